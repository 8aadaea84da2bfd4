// Values between Python and the library. Written by hand because nanobind's STL casters triple the compile time.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <map>
#include <memory>
#include <string>
#include <string_view>

#include "kiln/kiln.hpp"

namespace kiln::python {

namespace nb = nanobind;

/// Names in models and paths need not be UTF-8: stray bytes survive the round trip as surrogates.
nb::str to_python(std::string_view text);
std::string text_of(nb::handle text);
nb::tuple to_python(const Ints& values);
std::map<std::string, std::string> variables_of(const nb::dict& variables);
Ints ints_of(nb::handle values);
Stream stream_of(nb::handle address);

template <class Items, class Convert>
nb::list list_of(const Items& items, const Convert& convert) {
  nb::list list;
  for (const auto& item : items) list.append(convert(item));
  return list;
}

/// A view of a Python array, which it keeps alive. It takes anything with a buffer or DLPack, or a pair of such an
/// array and the name of the type that its bits really have.
struct ArrayView {
  /// With `writable`, refuses an array that its owner marks read-only.
  explicit ArrayView(nb::handle object, bool writable = false);
  /// A Python object that keeps the array alive too.
  nb::capsule keeper() const;

  nb::ndarray<nb::ro> owner;
  TensorView view;
};

Tensor copy_of(nb::handle array);

/// Matches `Wrapper` in _arrays.py.
enum class Wrapper { kNumpy, kCapsule, kDlpackObject };

/// Shares the tensor's memory. A type that `wrapper` cannot name comes as a pair, as `ArrayView` takes it.
nb::object to_python(const Tensor& tensor, Wrapper wrapper = Wrapper::kNumpy);

nb::list specs_to_python(const std::vector<TensorSpec>& specs);

/// A reference that any thread may copy and drop without holding the GIL.
std::shared_ptr<nb::object> share(nb::handle object);

/// Calls `work` without the GIL.
template <class Work>
auto unlocked(const Work& work) {
  const nb::gil_scoped_release release;
  return work();
}

void bind_calibration(nb::class_<Config>& type);
void bind_config(nb::module_& module);
void bind_custom_ops(nb::class_<Config>& type);
void bind_engine(nb::module_& module);
void bind_gpu_batches(nb::module_& module);
void bind_repository(nb::module_& module);
void bind_state(nb::module_& module);

}  // namespace kiln::python
