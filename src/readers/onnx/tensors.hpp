// ONNX's element types, value types and stored tensors.
#pragma once

#include <map>
#include <string>

#include "readers/onnx/model.hpp"

namespace kiln::onnx {

/// Ends the refusal of a value that is no numeric tensor, which the fallback cannot take either.
constexpr std::string_view kProviderRemedy =
    ". In Python, tensorkiln.onnxruntime.InferenceSession leaves such values to ONNX Runtime";

/// Refuses a TensorProto.DataType that has no DType, by name.
DType element_type(std::int64_t code);
std::int64_t element_type_code(DType dtype);
/// Whether a file holds two elements in each byte.
bool is_packed(DType dtype);

/// What a TypeProto says of a tensor. Refuses sequences and maps.
DeclaredInput parse_type(std::string_view name, const Message& type);
/// A ValueInfoProto.
std::string encode_value_info(const std::string& name, std::optional<DType> dtype,
                              const std::optional<std::vector<DeclaredInput::Axis>>& shape);
std::string encode_value_info(const std::string& name, const TensorType& type);

/// `given`, which the user supplies for a stored tensor's elements. Refuses another type or shape.
Tensor in_place_of(const Initializer& stored, const Tensor& given);

/// Reads TensorProtos, in place where their bytes allow it.
class TensorReader {
 public:
  explicit TensorReader(const ModelSource& source) : source_(source) {}

  Tensor read(const Initializer& stored);

 private:
  Tensor read_dense(const Message& proto);
  Tensor read_sparse(const Message& proto);
  Bytes external_bytes(const Message& proto, std::size_t expected);

  const ModelSource& source_;
  std::map<std::string, Bytes> files_;
  std::int64_t sparse_bytes_ = 0;
};

}  // namespace kiln::onnx
