#include "refit/overwrite_weights.hpp"

#include <algorithm>

namespace kiln {
namespace {

void add_device_weights(const Plan& plan, DeviceWeights& weights) {
  weights.blocks.insert(weights.blocks.end(), plan.uploads.begin(), plan.uploads.end());
  for (const PlanSegment& segment : plan.segments) {
    for (const Step& step : segment.steps) weights.kernels.push_back(step.kernel->name());
    for (const auto& inner : segment.subplans) add_device_weights(*inner, weights);
  }
}

}  // namespace

std::optional<DeviceWeights> DeviceWeights::of(const Compiled& compiled) {
  auto packed = compiled.backend().weight_blocks();
  if (!packed) return std::nullopt;
  DeviceWeights weights{std::move(*packed), {}};
  add_device_weights(*compiled.plan, weights);
  return weights;
}

bool DeviceWeights::has_layout_of(const DeviceWeights& other) const {
  return kernels == other.kernels &&
         std::ranges::equal(blocks, other.blocks, {}, &WeightBlock::bytes, &WeightBlock::bytes);
}

bool DeviceWeights::has_memory_of(const DeviceWeights& other) const {
  return std::ranges::equal(blocks, other.blocks, {}, &WeightBlock::memory, &WeightBlock::memory);
}

bool reads_only_device_weights(const Plan& plan) {
  const auto uses_host = [](const PlanSegment& segment) { return segment.sizing || segment.place != Place::kDevice; };
  const auto is_weight = [](const Port& port) { return dense(port.value).buffer.is_weight(); };
  return std::ranges::none_of(plan.segments, uses_host) && std::ranges::none_of(plan.graph->outputs(), is_weight);
}

void overwrite_weights(std::span<const DeviceWeights> targets, const DeviceWeights& fresh, const Backend& backend) {
  const std::unique_ptr<Queue> queue = backend.create_queue();
  backend.wait_until_idle();
  for (const DeviceWeights& target : targets) {
    for (std::size_t i = 0; i < fresh.blocks.size(); ++i) {
      const WeightBlock& from = fresh.blocks[i];
      queue->copy(target.blocks[i].memory.get(), backend.memory(), from.memory.get(), backend.memory(), from.bytes);
    }
  }
  queue->synchronize();
}

}  // namespace kiln
