// Iota and Dims: tensors that follow from the shapes.
#include <cstring>

#include "backends/cpu/steps.hpp"
#include "backends/reference/reference.hpp"

namespace kiln::cpu {

std::optional<Step> sizes_step(const Node& node, const DevicePointer& device) {
  return make_step(node, device, "sizes", {}, {whole(node.output())},
                   [op = node.op](Device&, const Arguments& shapes, const Bindings& symbols) -> Runner {
                     const Tensor values(shapes.outputs[0].dtype, shapes.outputs[0].shape);
                     const TensorView view = values.view();
                     reference::run(op, symbols, {}, {&view, 1});
                     return {[values](const Arguments& arguments) {
                       std::memcpy(arguments.outputs[0].data, values.data(), values.bytes());
                     }};
                   });
}

}  // namespace kiln::cpu
