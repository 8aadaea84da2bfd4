#include "plugins/onnxruntime/values.hpp"

#include <utility>

#include "support/pattern.hpp"

namespace kiln::ort {
namespace {

constexpr std::pair<ONNXTensorElementDataType, DType> kElementTypes[] = {
    {ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, DType::kFloat32},
    {ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16, DType::kFloat16},
    {ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16, DType::kBFloat16},
    {ONNX_TENSOR_ELEMENT_DATA_TYPE_DOUBLE, DType::kFloat64},
    {ONNX_TENSOR_ELEMENT_DATA_TYPE_INT8, DType::kInt8},
    {ONNX_TENSOR_ELEMENT_DATA_TYPE_INT16, DType::kInt16},
    {ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32, DType::kInt32},
    {ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64, DType::kInt64},
    {ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8, DType::kUInt8},
    {ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT16, DType::kUInt16},
    {ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT32, DType::kUInt32},
    {ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT64, DType::kUInt64},
    {ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL, DType::kBool},
    {ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT8E4M3FN, DType::kFloat8E4M3FN},
    {ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT8E4M3FNUZ, DType::kFloat8E4M3FNUZ},
    {ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT8E5M2, DType::kFloat8E5M2},
    {ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT8E5M2FNUZ, DType::kFloat8E5M2FNUZ}};

ONNXTensorElementDataType element_in(Ort::ConstTypeInfo type) {
  switch (type.GetONNXType()) {
    case ONNX_TYPE_TENSOR:
      return type.GetTensorTypeAndShapeInfo().GetElementType();
    case ONNX_TYPE_SEQUENCE:
      return element_in(type.GetSequenceTypeInfo().GetSequenceElementType().GetConst());
    case ONNX_TYPE_OPTIONAL:
      return element_in(type.GetOptionalTypeInfo().GetOptionalElementType().GetConst());
    default:
      return ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED;
  }
}

std::vector<Ort::ConstValueInfo> without_omitted(std::vector<Ort::ConstValueInfo> values) {
  std::erase_if(values, [](const OrtValueInfo* value) { return !value; });
  return values;
}

}  // namespace

std::optional<DType> dtype_of(ONNXTensorElementDataType type) {
  for (const auto& [theirs, ours] : kElementTypes) {
    if (theirs == type) return ours;
  }
  return std::nullopt;
}

Memory memory_of(const OrtValue* tensor) {
  const OrtEpApi& api = Ort::GetEpApi();
  const OrtMemoryDevice* device = api.Value_GetMemoryDevice(tensor);
  const bool on_gpu = api.MemoryDevice_GetDeviceType(device) == OrtMemoryInfoDeviceType_GPU &&
                      api.MemoryDevice_GetMemoryType(device) == OrtDeviceMemoryType_DEFAULT;
  return on_gpu ? Memory::cuda(static_cast<int>(api.MemoryDevice_GetDeviceId(device))) : Memory::host();
}

TensorView view_of(Ort::ConstValue tensor) {
  const Ort::TensorTypeAndShapeInfo type = tensor.GetTensorTypeAndShapeInfo();
  return {const_cast<void*>(tensor.GetTensorRawData()),
          dtype_of(type.GetElementType()).value(),
          type.GetShape(),
          {},
          memory_of(tensor)};
}

ValueType type_of(Ort::ConstValueInfo value, bool host_knows_ranks) {
  const OrtTypeInfo* known = nullptr;
  if (!Ort::Status(Ort::GetApi().GetValueInfoTypeInfo(value, &known)).IsOK() || !known) return {};
  const Ort::ConstTypeInfo info(known);
  ValueType type{info.GetONNXType() == ONNX_TYPE_TENSOR, element_in(info)};
  if (!type.is_tensor) return type;
  const auto tensor = info.GetTensorTypeAndShapeInfo();
  if (tensor.GetDimensionsCount() == 0 && !(host_knows_ranks && tensor.HasShape())) return type;
  type.shape = tensor.GetShape();
  for (const char* name : tensor.GetSymbolicDimensions()) type.dim_names.emplace_back(name);
  return type;
}

std::string name_of(Ort::ConstNode node) {
  const std::string name = node.GetName();
  const std::vector<Ort::ConstValueInfo> results = results_of(node);
  return name.empty() && !results.empty() ? results[0].GetName() : name;
}

bool names_any(const std::string& pattern, const std::vector<Ort::ConstNode>& nodes) {
  return std::ranges::any_of(
      nodes, [&](Ort::ConstNode node) { return names_node({&pattern, 1}, name_of(node), node.GetOperatorType()); });
}

std::vector<Ort::ConstValueInfo> values_read_by(Ort::ConstNode node) {
  std::vector<Ort::ConstValueInfo> values = without_omitted(node.GetInputs());
  for (const Ort::ConstValueInfo& captured : node.GetImplicitInputs()) values.push_back(captured);
  return values;
}

std::vector<Ort::ConstValueInfo> results_of(Ort::ConstNode node) { return without_omitted(node.GetOutputs()); }

}  // namespace kiln::ort
