#include "plugins/onnxruntime/engine_node.hpp"

#include <algorithm>

#include "plugins/onnxruntime/values.hpp"
#include "support/format.hpp"

namespace kiln::ort {
namespace {

/// The types are checked because an engine writes into buffers that the node's types size.
std::vector<std::size_t> positions_of(const std::vector<TensorSpec>& specs,
                                      const std::vector<Ort::ConstValueInfo>& values) {
  std::vector<std::size_t> positions;
  for (const TensorSpec& spec : specs) {
    const auto found = std::ranges::find(values, spec.name, [](Ort::ConstValueInfo value) { return value.GetName(); });
    if (found == values.end() || dtype_of(type_of(*found, false).element) != spec.dtype) {
      refuse("the engine has the {} tensor '{}', but its node does not", to_string(spec.dtype), printable(spec.name));
    }
    positions.push_back(found - values.begin());
  }
  return positions;
}

}  // namespace

EngineNode::EngineNode(Engine engine, Ort::ConstNode fused, const Gpus* gpus)
    : OrtNodeComputeInfo{.ort_version_supported = kAbiVersion},
      engine_(std::move(engine)),
      gpus_(gpus),
      inputs_(positions_of(engine_.inputs(), fused.GetInputs())),
      outputs_(positions_of(engine_.outputs(), fused.GetOutputs())) {
  CreateState = [](OrtNodeComputeInfo* self, OrtNodeComputeContext*, void** state) -> OrtStatus* {
    *state = self;
    return nullptr;
  };
  Compute = [](OrtNodeComputeInfo* self, void*, OrtKernelContext* context) {
    return status_of([&] { static_cast<const EngineNode*>(self)->run(Ort::KernelContext(context)); });
  };
  ReleaseState = [](OrtNodeComputeInfo*, void*) {};
}

void EngineNode::run(const Ort::KernelContext& context) const {
  std::vector<TensorView> inputs;
  inputs.reserve(inputs_.size());
  for (const std::size_t position : inputs_) inputs.push_back(view_of(context.GetInput(position)));
  if (!inputs.empty() && !inputs[0].memory.is_host()) require_no_stream(context.GetGPUComputeStream());
  if (gpus_) return run_through_host(context, inputs);
  engine_.run_into(inputs, [&](std::size_t index, const Ints& shape) {
    Ort::UnownedValue result = context.GetOutput(outputs_[index], shape);
    return TensorView{.data = result.GetTensorMutableRawData(), .memory = memory_of(result)};
  });
}

void EngineNode::run_through_host(const Ort::KernelContext& context, std::vector<TensorView>& inputs) const {
  std::vector<Tensor> copies;
  for (TensorView& view : inputs) {
    const Tensor& copy = copies.emplace_back(view.dtype, view.shape);
    gpus_->copy(copy.data(), Memory::host(), view.data, view.memory, view.bytes());
    view = copy.view();
  }
  const Outputs results = engine_.run(inputs);
  for (std::size_t i = 0; i < results.size(); ++i) {
    Ort::UnownedValue target = context.GetOutput(outputs_[i], results[i].shape());
    gpus_->copy(target.GetTensorMutableRawData(), memory_of(target), results[i].data(), Memory::host(),
                results[i].bytes());
  }
}

}  // namespace kiln::ort
