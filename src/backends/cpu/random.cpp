#include "backends/reference/random.hpp"

#include "backends/cpu/steps.hpp"

namespace kiln::cpu {

std::optional<Step> random_step(const Node& node, const DevicePointer& device) {
  const Distribution distribution = node.op.as<op::Random>()->distribution;
  const Index cycles = distribution == Distribution::kNormal ? 150 : 40;
  return make_step(node, device, "random", {whole(node.inputs[0])}, {whole(node.output())},
                   [=](Device& on, const Arguments& shapes, const Bindings&) -> Runner {
                     return {[=, &on, pairs = (shapes.outputs[0].size() + 1) / 2](const Arguments& arguments) {
                       auto& state = *arguments.inputs[0].as<reference::GeneratorState>();
                       on.for_ranges(pairs, cycles, [&](Index first, Index end, int /*thread*/) {
                         reference::draw_pairs(distribution, state, first, end, arguments.outputs[0]);
                       });
                       ++state.draws;
                     }};
                   });
}

}  // namespace kiln::cpu
