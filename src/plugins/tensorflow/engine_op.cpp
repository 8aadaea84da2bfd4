// The TensorkilnEngine op. Its tensors are on the host; an engine for a GPU copies them itself.
#include <memory>
#include <utility>

#include "kiln/engine.hpp"
#include "plugins/tensorflow/api.hpp"
#include "support/format.hpp"

namespace kiln::tensorflow_op {
namespace {

constexpr const char* kOpName = "TensorkilnEngine";

using Status = std::unique_ptr<TF_Status, decltype(&TF_DeleteStatus)>;
using TensorHandle = std::unique_ptr<TF_Tensor, decltype(&TF_DeleteTensor)>;

Status new_status() { return {TF_NewStatus(), TF_DeleteStatus}; }

void check(const Status& status) {
  if (TF_GetCode(status.get()) != TF_OK) fail("{}", TF_Message(status.get()));
}

/// Runs `work` on this side of the C API, and tells TensorFlow through `report` if it throws.
template <class Context, class Work>
void guarded(Context* context, void (*report)(Context*, TF_Status*), const Work& work) noexcept {
  const Status status = new_status();
  try {
    work(status);
  } catch (const std::exception& error) {
    TF_SetStatus(status.get(), dynamic_cast<const ValueError*>(&error) ? TF_INVALID_ARGUMENT : TF_INTERNAL,
                 error.what());
    report(context, status.get());
  }
}

DType dtype_of(TF_DataType type) {
  using enum DType;
  constexpr std::pair<int, DType> kTypes[] = {
      {1, kFloat32}, {2, kFloat64},   {3, kInt32},   {4, kUInt8},    {5, kInt16},   {6, kInt8},   {9, kInt64},
      {10, kBool},   {14, kBFloat16}, {17, kUInt16}, {19, kFloat16}, {22, kUInt32}, {23, kUInt64}};
  for (const auto& [code, dtype] : kTypes) {
    if (code == type) return dtype;
  }
  refuse("an engine takes no tensor of TensorFlow's type number {}", static_cast<int>(type));
}

std::string text_attribute(TF_OpKernelConstruction* context, const char* name, const Status& status) {
  std::int32_t list_size = 0, size = 0;
  TF_OpKernelConstruction_GetAttrSize(context, name, &list_size, &size, status.get());
  check(status);
  std::string text(size, '\0');
  if (size > 0) TF_OpKernelConstruction_GetAttrString(context, name, text.data(), text.size(), status.get());
  check(status);
  return text;
}

void* create_kernel(TF_OpKernelConstruction* context) {
  Engine* engine = nullptr;
  guarded(context, TF_OpKernelConstruction_Failure, [&](const Status& status) {
    Config config;
    config.update_from_json(text_attribute(context, "settings", status));
    const std::string bytes = text_attribute(context, "engine", status);
    engine = new Engine(load(std::as_bytes(std::span(bytes)), config));
  });
  return engine;
}

void run_engine(const Engine& engine, TF_OpKernelContext* context, const Status& status) {
  std::vector<TensorHandle> held;
  std::vector<TensorView> inputs;
  for (int i = 0; i < TF_NumInputs(context); ++i) {
    TF_Tensor* tensor = nullptr;
    TF_GetInput(context, i, &tensor, status.get());
    check(status);
    held.emplace_back(tensor, TF_DeleteTensor);
    TensorView& view = inputs.emplace_back(TensorView{TF_TensorData(tensor), dtype_of(TF_TensorType(tensor))});
    for (int axis = 0; axis < TF_NumDims(tensor); ++axis) view.shape.push_back(TF_Dim(tensor, axis));
  }
  if (TF_NumOutputs(context) != std::ssize(engine.outputs())) {
    refuse("the op has {} outputs, but its engine has {}", TF_NumOutputs(context), engine.outputs().size());
  }
  engine.run_into(inputs, [&](std::size_t index, const Ints& shape) {
    const int position = static_cast<int>(index);
    const TF_DataType type = TF_ExpectedOutputDataType(context, position);
    TensorView view{nullptr, dtype_of(type), shape};
    if (view.dtype != engine.outputs()[index].dtype) refuse("output {} of the op is not of its engine's type", index);
    held.emplace_back(TF_AllocateOutput(context, position, type, shape.data(), static_cast<int>(shape.size()),
                                        view.bytes(), status.get()),
                      TF_DeleteTensor);
    check(status);
    view.data = TF_TensorData(held.back().get());
    return view;
  });
}

void compute(void* engine, TF_OpKernelContext* context) {
  guarded(context, TF_OpKernelContext_Failure,
          [&](const Status& status) { run_engine(*static_cast<const Engine*>(engine), context, status); });
}

[[gnu::constructor]] void register_op() {
  TF_OpDefinitionBuilder* op = TF_NewOpDefinitionBuilder(kOpName);
  TF_OpDefinitionBuilderAddInput(op, "inputs: input_types");
  TF_OpDefinitionBuilderAddOutput(op, "outputs: output_types");
  // `settings` is the JSON of those that a load takes.
  for (const char* attribute :
       {"engine: string", "settings: string", "input_types: list(type) >= 0", "output_types: list(type)"}) {
    TF_OpDefinitionBuilderAddAttr(op, attribute);
  }
  TF_OpDefinitionBuilderSetShapeInferenceFunction(op, TF_ShapeInferenceContextSetUnknownShape);
  const Status status = new_status();
  TF_RegisterOpDefinition(op, status.get());
  const auto destroy = [](void* engine) { delete static_cast<Engine*>(engine); };
  TF_RegisterKernelBuilder(kOpName, TF_NewKernelBuilder(kOpName, "CPU", create_kernel, compute, destroy), status.get());
}

}  // namespace
}  // namespace kiln::tensorflow_op
