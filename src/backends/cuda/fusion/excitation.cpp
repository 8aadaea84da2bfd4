// The excitation_fusion pass.
#include <algorithm>

#include "backends/cuda/fusion/fusion.hpp"
#include "backends/cuda/ops/elementwise/excite.hpp"

namespace kiln::cuda {
namespace {

/// Every block reads the first layer's weights, and holds its share of the second's in registers.
constexpr std::int64_t kMostSqueezingBytes = 128 << 10, kMostHidden = 64;
/// From so many on, a GEMM shares its weights among them.
constexpr std::int64_t kManyImages = 16;

/// Whether the window gives all the pixels of each image one row of its buffer.
bool is_by_image_and_channel(const Operand& window) {
  const Shape& shape = window.shape;
  if (window.offset != 0 || product(window.buffer.shape()) != shape[0] * shape.back() ||
      window.buffer.dim(-1) != shape.back())
    return false;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    const Dim wanted = axis == 0 ? shape.back() : Dim(axis + 1 == shape.size() ? 1 : 0);
    if (shape[axis] != 1 && window.strides[axis] != wanted) return false;
  }
  return true;
}

bool is_read_once(const Fuser& fuser, Value value, const Node& reader) {
  const Node* user = fuser.graph().only_user(value);
  while (user != nullptr && user->op.is<op::Reshape>()) user = fuser.graph().only_user(user->output());
  const auto buffer_of = [](Value input) { return strided(input).buffer; };
  return user == &reader && !fuser.lowering().is_needed(value) &&
         std::ranges::count(reader.inputs, value, buffer_of) == 1;
}

}  // namespace

void fuse_excitation(Fuser& fuser, const Device& /*device*/) {
  const Node& root = fuser.root();
  if (!is_elementwise(root.op) || root.output().rank() < 3 || !fuser.region().members().empty()) return;
  for (const Value input : root.inputs) {
    const Operand window = broadcast_to(strided(input), root.output().shape());
    const Node& gating = window.buffer.node();
    if (!dense_weights(gating) || !is_by_image_and_channel(window)) continue;
    const Value hidden = dense(gating.inputs[0]).buffer;
    const std::optional<Operand> weights = dense_weights(hidden.node());
    if (!weights || hidden.dim(-1) != gating.inputs[0].dim(-1) || !fuser.owns(hidden.node())) continue;
    const auto objection = [&]() -> Objection {
      if (!is_read_once(fuser, window.buffer, root) || !is_read_once(fuser, hidden, gating))
        return "another node reads its result";
      const bool is_small = weights->shape[0].value() <= kMostHidden &&
                            std::cmp_less_equal(weights->buffer.constant()->bytes(), kMostSqueezingBytes);
      if (!is_small) return "its layers are too large for every block to repeat";
      const Ints shape = evaluate(root.output().shape(), fuser.lowering().shapes.front());
      const bool is_mostly_weights = 4 * weights->buffer.constant()->size() * shape[0] > 3 * element_count(shape);
      return shape[0] >= kManyImages && is_mostly_weights ? "its weights would be read for each of many small images"
                                                          : "";
    };
    if (!fuser.offer(gating, root, objection)) continue;
    fuser.offer(hidden.node(), gating, [] { return Objection(); });
    return;
  }
}

}  // namespace kiln::cuda
