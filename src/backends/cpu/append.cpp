#include "backends/cpu/pointwise.hpp"
#include "backends/cpu/steps.hpp"

namespace kiln::cpu {

std::vector<Step> append_steps(const Node& node, const DevicePointer& device) {
  std::vector<Step> steps;
  for (const ElementwiseWork& copy : elementwise_work(node)) {
    const auto plan = [program = copy.program, axis = node.op.as<op::Append>()->axis](
                          Device& on, const Arguments& shapes, const Bindings&) -> Runner {
      const TensorView& window = shapes.outputs[0];
      const Index stride = window.strides[axis] * bytes_of(window.dtype);
      const Pointwise map(on.routines, program, std::span(shapes.inputs).first(1), window);
      return {[&on, map, stride](const Arguments& arguments) {
        const Index spare = *arguments.inputs[1].as<std::int64_t>();
        map.run_all(on, {arguments.inputs.data(), address(arguments.outputs[0]) - spare * stride});
      }};
    };
    steps.push_back(
        make_step(node, device, "append", {copy.inputs[0], whole(node.inputs.back())}, {copy.output}, plan));
  }
  return steps;
}

}  // namespace kiln::cpu
