#include "convert.hpp"

#include <array>

namespace kiln::python {
namespace {

using Code = nb::dlpack::dtype_code;

struct TypeRow {
  DType dtype;
  Code code;
};

constexpr auto kDlpackTypes = std::to_array<TypeRow>({{DType::kFloat32, Code::Float},
                                                      {DType::kInt64, Code::Int},
                                                      {DType::kFloat16, Code::Float},
                                                      {DType::kFloat64, Code::Float},
                                                      {DType::kInt8, Code::Int},
                                                      {DType::kInt16, Code::Int},
                                                      {DType::kInt32, Code::Int},
                                                      {DType::kUInt8, Code::UInt},
                                                      {DType::kUInt16, Code::UInt},
                                                      {DType::kUInt32, Code::UInt},
                                                      {DType::kUInt64, Code::UInt},
                                                      {DType::kBool, Code::Bool},
                                                      {DType::kBFloat16, Code::Bfloat},
                                                      {DType::kFloat8E4M3FN, Code::Float8_E4M3FN},
                                                      {DType::kFloat8E4M3FNUZ, Code::Float8_E4M3FNUZ},
                                                      {DType::kFloat8E5M2, Code::Float8_E5M2},
                                                      {DType::kFloat8E5M2FNUZ, Code::Float8_E5M2FNUZ}});

nb::dlpack::dtype dlpack_type(Code code, DType dtype) {
  return {static_cast<std::uint8_t>(code), static_cast<std::uint8_t>(8 * size_of(dtype)), 1};
}

DType dtype_of(nb::dlpack::dtype type) {
  for (const TypeRow& row : kDlpackTypes) {
    if (dlpack_type(row.code, row.dtype) == type) return row.dtype;
  }
  throw ValueError("The array's element type is not one that an engine takes.");
}

Memory memory_of(const nb::ndarray<nb::ro>& array) {
  const int type = array.device_type();
  if (type == nb::device::cpu::value || type == nb::device::cuda_host::value) return Memory::host();
  if (type == nb::device::cuda::value || type == nb::device::cuda_managed::value)
    return Memory::cuda(array.device_id());
  throw ValueError("The array is neither in host memory nor on a CUDA device.");
}

template <class... Framework>
nb::object wrap(const Tensor& tensor, Code code) {
  const nb::capsule owner(new Tensor(tensor), [](void* kept) noexcept { delete static_cast<Tensor*>(kept); });
  const Memory memory = tensor.memory();
  const std::vector<std::size_t> shape(tensor.shape().begin(), tensor.shape().end());
  return nb::ndarray<Framework...>(tensor.data(), shape.size(), shape.data(), owner, nullptr,
                                   dlpack_type(code, tensor.dtype()),
                                   memory.is_host() ? nb::device::cpu::value : nb::device::cuda::value,
                                   memory.is_host() ? 0 : memory.cuda_device)
      .cast(nb::rv_policy::reference);
}

nb::object wrap_as(const Tensor& tensor, Code code, Wrapper wrapper) {
  if (wrapper == Wrapper::kCapsule) return wrap<>(tensor, code);
  return wrapper == Wrapper::kNumpy ? wrap<nb::numpy>(tensor, code) : wrap<nb::array_api>(tensor, code);
}

}  // namespace

nb::str to_python(std::string_view text) {
  return nb::steal<nb::str>(PyUnicode_DecodeUTF8(text.data(), static_cast<Py_ssize_t>(text.size()), "surrogateescape"));
}

std::string text_of(nb::handle text) {
  if (!nb::isinstance<nb::str>(text)) throw ValueError(std::string("Expected a string, not ") + nb::repr(text).c_str());
  const auto bytes = nb::steal<nb::bytes>(PyUnicode_AsEncodedString(text.ptr(), "utf-8", "surrogateescape"));
  if (!bytes.is_valid()) throw nb::python_error();
  return {bytes.c_str(), bytes.size()};
}

nb::tuple to_python(const Ints& values) {
  return nb::tuple(list_of(values, [](std::int64_t value) { return value; }));
}

std::map<std::string, std::string> variables_of(const nb::dict& variables) {
  std::map<std::string, std::string> texts;
  for (const auto [name, value] : variables) texts[text_of(name)] = text_of(value);
  return texts;
}

Ints ints_of(nb::handle values) {
  Ints result;
  for (const nb::handle value : values) {
    if (!nb::try_cast(value, result.emplace_back())) {
      throw ValueError(std::string("Expected whole numbers, not ") + nb::repr(values).c_str());
    }
  }
  return result;
}

Stream stream_of(nb::handle address) {
  return address.is_none() ? Stream() : Stream(reinterpret_cast<void*>(nb::cast<std::uintptr_t>(address)));
}

ArrayView::ArrayView(nb::handle object, bool writable) {
  const bool pair = nb::isinstance<nb::tuple>(object);
  const nb::object array = pair ? nb::object(object[0]) : nb::borrow(object);
  if (nb::ndarray<> changeable; writable && nb::try_cast(array, changeable, false)) {
    owner = nb::ndarray<nb::ro>(changeable);
  } else if (!nb::try_cast(array, owner, false)) {
    throw ValueError("The array cannot be shared through DLPack.");
  } else if (writable) {
    throw ValueError("The buffer for an output is read-only.");
  }
  view.data = const_cast<void*>(owner.data());
  view.dtype = pair ? parse_dtype(text_of(object[1])).value() : dtype_of(owner.dtype());
  view.shape.assign(owner.shape_ptr(), owner.shape_ptr() + owner.ndim());
  view.strides.assign(owner.stride_ptr(), owner.stride_ptr() + owner.ndim());
  view.memory = memory_of(owner);
}

nb::capsule ArrayView::keeper() const {
  return nb::capsule(new ArrayView(*this), [](void* kept) noexcept { delete static_cast<ArrayView*>(kept); });
}

Tensor copy_of(nb::handle array) {
  const ArrayView source(array);
  if (!source.view.memory.is_host()) throw ValueError("This array must be in host memory.");
  return Tensor::copy_of(source.view);
}

nb::object to_python(const Tensor& tensor, Wrapper wrapper) {
  for (const TypeRow& row : kDlpackTypes) {
    const bool in_numpy = row.code <= Code::Float || row.code == Code::Bool;
    if (row.dtype == tensor.dtype() && (in_numpy || wrapper != Wrapper::kNumpy)) {
      return wrap_as(tensor, row.code, wrapper);
    }
  }
  return nb::make_tuple(wrap_as(tensor, Code::UInt, wrapper), to_python(to_string(tensor.dtype())));
}

nb::list specs_to_python(const std::vector<TensorSpec>& specs) {
  return list_of(specs, [](const TensorSpec& spec) {
    nb::list shape;
    for (std::size_t axis = 0; axis < spec.shape.size(); ++axis) {
      shape.append(spec.shape[axis] < 0 ? nb::object(to_python(spec.dim_names[axis])) : nb::int_(spec.shape[axis]));
    }
    return nb::make_tuple(to_python(spec.name), to_python(to_string(spec.dtype)), nb::tuple(shape),
                          to_python(spec.format), to_python(spec.min), to_python(spec.opt), to_python(spec.max));
  });
}

std::shared_ptr<nb::object> share(nb::handle object) {
  return {new nb::object(nb::borrow(object)), [](nb::object* kept) {
            if (!nb::is_alive()) return;
            const nb::gil_scoped_acquire lock;
            delete kept;
          }};
}

}  // namespace kiln::python
