#include "readers/onnx/tensors.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <cstring>
#include <protozero/pbf_writer.hpp>

#include "ir/limits.hpp"
#include "support/format.hpp"

namespace kiln::onnx {
namespace {

enum TensorField {
  kDims = 1,
  kDataType = 2,
  kFloatData = 4,
  kInt32Data = 5,
  kInt64Data = 7,
  kRawData = 9,
  kDoubleData = 10,
  kUInt64Data = 11,
  kExternalData = 13,
  kDataLocation = 14
};

/// By TensorProto.DataType; the names are those of `to_string(DType)`.
constexpr std::array<std::string_view, 29> kTypeNames = {"undefined",
                                                         "float32",
                                                         "uint8",
                                                         "int8",
                                                         "uint16",
                                                         "int16",
                                                         "int32",
                                                         "int64",
                                                         "string",
                                                         "bool",
                                                         "float16",
                                                         "float64",
                                                         "uint32",
                                                         "uint64",
                                                         "complex64",
                                                         "complex128",
                                                         "bfloat16",
                                                         "float8_e4m3fn",
                                                         "float8_e4m3fnuz",
                                                         "float8_e5m2",
                                                         "float8_e5m2fnuz",
                                                         "uint4",
                                                         "int4",
                                                         "float4_e2m1fn",
                                                         "float8_e8m0fnu",
                                                         "uint2",
                                                         "int2",
                                                         "float6_e2m3fn",
                                                         "float6_e3m2fn"};

Ints checked_shape(Ints shape, DType dtype, std::int64_t most_bytes) {
  if (std::ssize(shape) > kMaxRank) refuse("its rank is {}; the limit is {}", shape.size(), kMaxRank);
  if (element_count(shape) * size_of(dtype) > static_cast<std::size_t>(most_bytes)) {
    refuse("{}{} is past the limit of {}", to_string(dtype), to_string(shape), format_bytes(most_bytes));
  }
  return shape;
}

template <class T>
Bytes bytes_of(const std::vector<T>& values) {
  return Bytes::copy(std::as_bytes(std::span(values)));
}

/// The typed fields hold narrow integers, bit patterns and packed pairs in their low bytes.
Bytes typed_bytes(const Message& proto, DType dtype) {
  if (dtype == DType::kFloat32) return bytes_of(proto.float32s(kFloatData));
  if (dtype == DType::kFloat64) return bytes_of(proto.float64s(kDoubleData));
  const bool wide_unsigned = dtype == DType::kUInt32 || dtype == DType::kUInt64;
  const Ints values = proto.integers(dtype == DType::kInt64 ? kInt64Data : wide_unsigned ? kUInt64Data : kInt32Data);
  const std::size_t width = size_of(dtype);
  std::vector<std::byte> bytes(values.size() * width);
  for (std::size_t i = 0; i < values.size(); ++i) std::memcpy(&bytes[i * width], &values[i], width);
  return bytes_of(bytes);
}

Tensor unpack_nibbles(const Bytes& bytes, DType dtype, const Ints& shape) {
  Tensor tensor(dtype, shape);
  for (std::int64_t i = 0, count = tensor.size(); i < count; ++i) {
    const int nibble = (std::to_integer<int>(bytes.data()[i / 2]) >> (i % 2 * 4)) & 15;
    tensor.as<std::int8_t>()[i] = static_cast<std::int8_t>(dtype == DType::kInt4 && nibble > 7 ? nibble - 16 : nibble);
  }
  return tensor;
}

std::size_t parse_byte_count(std::string_view key, std::string_view text) {
  std::size_t value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size()) {
    refuse("the {} of its external data is '{}', not a number of bytes", key, printable(text));
  }
  return value;
}

}  // namespace

DType element_type(std::int64_t code) {
  if (code < 0 || code >= std::ssize(kTypeNames)) refuse("the element type with code {} is not supported", code);
  const std::string_view name = kTypeNames[static_cast<std::size_t>(code)];
  if (const std::optional<DType> dtype = parse_dtype(name)) return *dtype;
  refuse("the element type {} is not supported{}", name, name == "string" ? kProviderRemedy : "");
}

std::int64_t element_type_code(DType dtype) {
  return std::find(kTypeNames.begin(), kTypeNames.end(), to_string(dtype)) - kTypeNames.begin();
}

bool is_packed(DType dtype) { return dtype == DType::kInt4 || dtype == DType::kUInt4 || dtype == DType::kFloat4E2M1FN; }

DeclaredInput parse_type(std::string_view name, const Message& type) {
  constexpr int kTensor = 1, kSequence = 4, kMap = 5, kOptional = 9;
  const Message held = type.has(kOptional) ? type.message(kOptional).message(1) : type;
  if (!held.has(kTensor)) {
    refuse("it is {}, and only tensors are supported{}",
           held.has(kSequence) ? "a sequence"
           : held.has(kMap)    ? "a map"
                               : "not a dense tensor",
           kProviderRemedy);
  }
  const Message tensor = held.message(kTensor);
  DeclaredInput declared{std::string(name), element_type(tensor.integer(1)), std::nullopt};
  if (!tensor.has(2)) return declared;
  declared.shape.emplace();
  for (const Message& axis : tensor.message(2).messages(1)) {
    // Converters write these for "unknown"; they do not mean that two axes are equal.
    std::string label = axis.string(2);
    if (label == "?" || label == "*" || label == "-1" || label == "None") label.clear();
    declared.shape->push_back({std::max<std::int64_t>(axis.integer(1, -1), -1), label});
  }
  if (std::ssize(*declared.shape) > kMaxRank)
    refuse("its rank is {}; the limit is {}", declared.shape->size(), kMaxRank);
  return declared;
}

std::string encode_value_info(const std::string& name, std::optional<DType> dtype,
                              const std::optional<std::vector<DeclaredInput::Axis>>& shape) {
  using protozero::pbf_writer;
  std::string axes, tensor, type, info;
  pbf_writer(info).add_string(1, name);
  if (!dtype) return info;
  for (const DeclaredInput::Axis& each : shape.value_or(std::vector<DeclaredInput::Axis>())) {
    std::string axis;
    if (each.size >= 0) pbf_writer(axis).add_int64(1, each.size);
    if (!each.name.empty()) pbf_writer(axis).add_string(2, each.name);
    pbf_writer(axes).add_message(1, axis);
  }
  pbf_writer(tensor).add_int64(1, element_type_code(*dtype));
  if (shape) pbf_writer(tensor).add_message(2, axes);
  pbf_writer(type).add_message(1, tensor);
  pbf_writer(info).add_message(2, type);
  return info;
}

std::string encode_value_info(const std::string& name, const TensorType& type) {
  std::vector<DeclaredInput::Axis> axes;
  for (const Dim& size : type.shape) {
    axes.push_back(size.is_constant() ? DeclaredInput::Axis{size.value()} : DeclaredInput::Axis{-1, to_string(size)});
  }
  return encode_value_info(name, type.dtype, axes);
}

Tensor in_place_of(const Initializer& stored, const Tensor& given) {
  if (stored.sparse) refuse("it is sparse, so `params` cannot give it");
  const DType dtype = element_type(stored.proto.integer(kDataType));
  const Ints shape = stored.proto.integers(kDims);
  if (given.dtype() != dtype || given.shape() != shape) {
    refuse("it is {}{}, but `params` gives {}{}", to_string(dtype), to_string(shape), to_string(given.dtype()),
           to_string(given.shape()));
  }
  return given;
}

Tensor TensorReader::read(const Initializer& stored) {
  return stored.sparse ? read_sparse(stored.proto) : read_dense(stored.proto);
}

Tensor TensorReader::read_dense(const Message& proto) {
  const DType dtype = element_type(proto.integer(kDataType));
  const Ints shape = checked_shape(proto.integers(kDims), dtype, kMaxTensorBytes);
  const auto count = static_cast<std::size_t>(element_count(shape));
  const std::size_t expected = is_packed(dtype) ? (count + 1) / 2 : count * size_of(dtype);
  const Bytes bytes = proto.integer(kDataLocation) == 1 ? external_bytes(proto, expected)
                      : !proto.text(kRawData).empty()   ? source_.bytes.slice(proto.text(kRawData))
                                                        : typed_bytes(proto, dtype);
  if (bytes.size() != expected) {
    refuse("it holds {} bytes, but {}{} needs {}", bytes.size(), to_string(dtype), to_string(shape), expected);
  }
  if (count == 0) return {dtype, shape};
  if (is_packed(dtype)) return unpack_nibbles(bytes, dtype, shape);
  return bytes.as_tensor(dtype, shape);
}

Tensor TensorReader::read_sparse(const Message& proto) {
  const Tensor values = read_dense(proto.message(1));
  const Tensor index_tensor = read_dense(proto.message(2));
  const Ints indices = index_tensor.to_ints();
  const Ints shape = checked_shape(proto.integers(3), values.dtype(), kMaxImpliedBytes - sparse_bytes_);
  Tensor dense = Tensor::zeros(values.dtype(), shape);
  sparse_bytes_ += static_cast<std::int64_t>(dense.bytes());
  const Ints extents = index_tensor.shape().size() == 2 ? dense.shape() : Ints{dense.size()};
  const auto count = static_cast<std::size_t>(values.size());
  if (indices.size() != count * extents.size()) refuse("it has {} values but {} indices", count, indices.size());
  const std::size_t width = size_of(values.dtype());
  for (std::size_t i = 0, next = 0; i < count; ++i) {
    std::int64_t offset = 0;
    for (const std::int64_t extent : extents) {
      const std::int64_t index = indices[next++];
      if (index < 0 || index >= extent) refuse("its index {} is outside {}", index, to_string(dense.shape()));
      offset = offset * extent + index;
    }
    std::memcpy(dense.as<char>() + static_cast<std::size_t>(offset) * width, values.as<char>() + i * width, width);
  }
  return dense;
}

Bytes TensorReader::external_bytes(const Message& proto, std::size_t expected) {
  std::string location;
  std::size_t offset = 0, length = expected;
  for (const Message& entry : proto.messages(kExternalData)) {
    const std::string_view key = entry.text(1);
    if (key == "location") location = entry.string(2);
    if (key == "offset") offset = parse_byte_count(key, entry.text(2));
    if (key == "length") length = parse_byte_count(key, entry.text(2));
  }
  if (location.empty()) refuse("it is external, but names no file");
  if (source_.path.empty()) {
    refuse("its data is in the file '{}', which a model in memory cannot reach; pass the model's path",
           printable(location));
  }
  auto file = files_.find(location);
  if (file == files_.end()) {
    file = files_.emplace(location, Bytes::read(path_beside(source_.path, location))).first;
  }
  const Bytes& bytes = file->second;
  if (offset > bytes.size() || length > bytes.size() - offset) {
    refuse("it needs {} bytes from offset {} of '{}', which has {}", length, offset, printable(location), bytes.size());
  }
  return bytes.slice(offset, length);
}

}  // namespace kiln::onnx
