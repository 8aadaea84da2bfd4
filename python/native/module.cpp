// The thin native half of the package. Whatever can be said in Python is in ../tensorkiln.
#include <dlfcn.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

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

nb::object library_path() {
  Dl_info found{};
  dladdr(reinterpret_cast<void*>(&version), &found);
  return to_python(found.dli_fname);
}

nb::list supported_ops_to_python() {
  return list_of(supported_ops(),
                 [](const SupportedOp& each) { return nb::make_tuple(to_python(each.format), to_python(each.op)); });
}

}  // namespace
}  // namespace kiln::python

NB_MODULE(_native, module) {           // NOLINT(cppcoreguidelines-avoid-non-const-global-variables)
  nanobind::set_leak_warnings(false);  // An engine in a global variable is no leak.
  nanobind::register_exception_translator(kiln::python::translate);
  kiln::python::bind_config(module);
  kiln::python::bind_engine(module);
  kiln::python::bind_gpu_batches(module);
  kiln::python::bind_repository(module);
  module.def("supported_ops", kiln::python::supported_ops_to_python);
  module.attr("library_path") = kiln::python::library_path();
  module.def("checksum", [](nanobind::handle array) {
    const kiln::python::ArrayView dense(array);
    return static_cast<std::int64_t>(
        kiln::python::unlocked([&] { return XXH3_64bits(dense.view.data, dense.view.bytes()); }));
  });
  module.attr("version") = kiln::python::to_python(kiln::version());
}
