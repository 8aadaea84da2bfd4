#include "runtime/overwrite_weights.hpp"

#include <algorithm>

namespace kiln {
namespace {

std::optional<std::vector<WeightBlock>> all_weight_blocks(const Compiled& compiled) {
  const Plan& plan = *compiled.plan;
  const auto uses_host = [](const PlanSegment& segment) { return segment.sizing || segment.place != Place::kDevice; };
  const auto is_weight = [](const Port& port) { return dense(port.value).buffer.is_weight(); };
  if (std::ranges::any_of(plan.segments, uses_host) || std::ranges::any_of(plan.graph->outputs(), is_weight)) {
    return std::nullopt;
  }
  auto blocks = compiled.backend().weight_blocks();
  if (blocks) blocks->insert(blocks->end(), plan.uploads.begin(), plan.uploads.end());
  return blocks;
}

std::vector<std::string> kernel_names(const Plan& plan) {
  std::vector<std::string> names;
  for (const PlanSegment& segment : plan.segments) {
    for (const Step& step : segment.steps) names.push_back(step.kernel->name());
  }
  return names;
}

}  // namespace

bool can_overwrite_weights(const Compiled& in_use, const Compiled& fresh) {
  const auto to = all_weight_blocks(in_use);
  const auto from = all_weight_blocks(fresh);
  return to && from && std::ranges::equal(*to, *from, {}, &WeightBlock::bytes, &WeightBlock::bytes) &&
         kernel_names(*in_use.plan) == kernel_names(*fresh.plan);
}

void overwrite_weights(const Compiled& in_use, const Compiled& fresh) {
  const Backend& backend = in_use.backend();
  const auto to = all_weight_blocks(in_use).value();
  const auto from = all_weight_blocks(fresh).value();
  const std::unique_ptr<Queue> queue = backend.create_queue();
  backend.wait_until_idle();
  for (std::size_t i = 0; i < to.size(); ++i) {
    queue->copy(to[i].memory.get(), backend.memory(), from[i].memory.get(), backend.memory(), to[i].bytes);
  }
  queue->synchronize();
}

}  // namespace kiln
