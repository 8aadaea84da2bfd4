// What ONNX Runtime says of a graph's nodes and values, in our terms.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "kiln/tensor.hpp"
#include "plugins/onnxruntime/api.hpp"

namespace kiln::ort {

/// Empty for strings and the other types that we lack, and for 4-bit types, which ONNX Runtime packs and we do not.
std::optional<DType> dtype_of(ONNXTensorElementDataType type);
/// A tensor of a type that `dtype_of` knows.
TensorView view_of(Ort::ConstValue tensor);
Memory memory_of(const OrtValue* tensor);

struct ValueType {
  bool is_tensor = false;
  /// Of a tensor, or of the tensors in a sequence or an optional.
  ONNXTensorElementDataType element = ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED;
  std::optional<Ints> shape;  ///< Empty if the rank is unknown; -1 for an open size.
  std::vector<std::string> dim_names;
};

/// Before 1.24 ONNX Runtime cannot tell a scalar from a tensor of unknown rank, so neither has a shape there.
ValueType type_of(Ort::ConstValueInfo value, bool host_knows_ranks);

/// Its own name, or else its first result's.
std::string name_of(Ort::ConstNode node);
/// Whether `pattern` matches the name of one of `nodes`, or is its op's type.
bool names_any(const std::string& pattern, const std::vector<Ort::ConstNode>& nodes);
/// Its operands that are present, and the values that its subgraphs take from around them.
std::vector<Ort::ConstValueInfo> values_read_by(Ort::ConstNode node);
std::vector<Ort::ConstValueInfo> results_of(Ort::ConstNode node);

}  // namespace kiln::ort
