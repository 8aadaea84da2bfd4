// The thin native half of the package. Whatever can be said in Python is in ../tensorkiln.
#include "convert.hpp"

namespace kiln::python {
namespace {

void raise(const char* type, std::string_view message) {
  PyErr_SetObject(nb::module_::import_("tensorkiln._errors").attr(type).ptr(), to_python(message).ptr());
}

void translate(const std::exception_ptr& exception, void*) {
  try {
    std::rethrow_exception(exception);
  } catch (const ValueError& error) {
    raise("InvalidError", error.what());
  } catch (const Error& error) {
    raise("Error", error.what());
  } catch (const std::bad_alloc&) {
    raise("Error", "out of host memory");
  }
}

}  // namespace
}  // namespace kiln::python

NB_MODULE(_native, module) {           // NOLINT(cppcoreguidelines-avoid-non-const-global-variables)
  nanobind::set_leak_warnings(false);  // An engine in a global variable is no leak.
  nanobind::register_exception_translator(kiln::python::translate);
  kiln::python::bind_config(module);
  kiln::python::bind_engine(module);
  kiln::python::bind_repository(module);
  module.attr("version") = kiln::python::to_python(kiln::version());
}
