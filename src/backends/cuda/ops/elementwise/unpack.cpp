// The reader for Unpack.
#include "backends/cuda/jit/codegen.hpp"
#include "backends/cuda/ops/families.hpp"
#include "support/format.hpp"

namespace kiln::cuda {

Reader unpack_reader(Generator& g, const Node& node, int limit) {
  const op::Unpack& unpack = *node.op.as<op::Unpack>();
  // Rows of codes are aligned to 16 of them.
  const int width = width_dividing(unpack.depth, std::min(limit, 16));
  const std::string codes = g.input(dense(node.inputs[0])), scales = g.input(dense(node.inputs[1]));
  const std::string zero = node.inputs.size() > 2 ? format("widen({}[block])", g.input(dense(node.inputs[2])))
                                                  : format("{}", 1 << (unpack.bits - 1));
  const std::string body = format(
      "  const u32 row = i / {0}, k = i % {0}, block = row * {1} + k / {2};\n"
      "  unpack<{3}, {4}, {5}>({6} + u64(row) * {7}, k, widen({8}[block]), {9}, y);\n",
      std::max<std::int64_t>(unpack.depth, 1), g.size(node.inputs[1].dim(1)), unpack.block, unpack.bits, width,
      device_type(compute_type(unpack.to)), codes, g.size(node.inputs[0].dim(1)), scales, zero);
  g.include("device/packed.cuh");
  return {g.reader(unpack.to, body), width};
}

}  // namespace kiln::cuda
