#include "backends/reference/restriction.hpp"

#include <algorithm>

#include "support/numeric.hpp"

namespace kiln::reference {
namespace {

/// It starts with whole operands and the wanted result. An op's rule narrows the first, and widens the second.
class Restrictor {
 public:
  Restrictor(const Node& node, const Cuboid& wanted, const Bindings& symbols)
      : symbols_(symbols), op_(node.op), result_(wanted), all_(all_of(node.output())) {
    for (const Value input : node.inputs) operands_.push_back(all_of(input));
  }

  Restriction run() && {
    Op(op_).visit([&](const auto& attributes) { apply(attributes); });
    return {op_, result_, operands_};
  }

 private:
  void apply(const auto& /*op*/) { result_ = all_; }
  void apply(const op::Softmax& softmax) { along({softmax.axis}); }
  void apply(const op::Norm& norm) { along(norm.axes); }
  void apply(const op::Reduce& /*op*/) { reduce(); }
  void apply(const op::ArgReduce& /*op*/) { reduce(); }

  void apply(const op::Unpack& /*op*/) {
    widen(1);
    for (Cuboid& part : operands_) follow(part, 0, 0);
  }

  void apply(const op::MatMul& matmul) {
    Cuboid &left = operands_[0], &right = operands_[1];
    broadcast(left, 2);
    broadcast(right, 2);
    follow(left, left.sizes.size() - 2, last_axis() - 1);
    follow(right, right.sizes.size() - (matmul.transpose_b ? 2 : 1), last_axis());
    broadcast_from(2);
  }

  void apply(op::Conv conv) {
    conv.groups = keep_groups(conv.groups);
    for (std::size_t axis = 1; axis < last_axis(); ++axis) slide(conv.window, axis, operands_[1].sizes[axis]);
    op_ = conv;
  }

  void apply(op::ConvTranspose conv) {
    conv.groups = keep_groups(conv.groups);
    for (std::size_t axis = 1; axis < last_axis(); ++axis) {
      const std::int64_t stride = conv.window.strides[axis - 1];
      const std::int64_t reach = (operands_[1].sizes[axis] - 1) * conv.window.dilations[axis - 1];
      Dim& pad = conv.window.pads_begin[axis - 1];
      const std::int64_t first = result_.starts[axis] + pad.evaluate(symbols_);
      clip(operands_[0], axis, (first - reach) / stride, (first + result_.sizes[axis] - 1) / stride);
      pad = first - operands_[0].starts[axis] * stride;
    }
    op_ = conv;
  }

  // An average counts the padding at the image's own edges, so it takes the whole image.
  void apply(op::Pool pool) {
    follow(operands_[0], 0, 0);
    follow(operands_[0], last_axis(), last_axis());
    for (std::size_t axis = 1; axis < last_axis(); ++axis) {
      pool.fn == PoolFn::kMax ? slide(pool.window, axis, pool.kernel[axis - 1]) : widen(axis);
    }
    op_ = pool;
  }

  void apply(const op::Attention& attention) {
    enum : std::size_t { kBatch, kPosition, kHead, kChannel };
    const std::int64_t sharing = all_.sizes[kHead] / operands_[1].sizes[kHead];
    widen(kChannel);
    widen_to_multiples(kHead, sharing);
    // The diagonal is counted from the last query and the last key, so both lose as many.
    const std::int64_t later_queries = all_.sizes[kPosition] - result_.starts[kPosition] - result_.sizes[kPosition];
    const bool drops_keys = attention.causal && later_queries + 1 < operands_[1].sizes[kPosition];
    if (attention.causal && !drops_keys) result_.sizes[kPosition] += later_queries;
    for (const std::size_t axis : {kBatch, kPosition, kHead}) follow(operands_[0], axis, axis);
    for (Cuboid& heads : std::span(operands_).subspan(1, 2)) {
      follow(heads, kBatch, kBatch);
      heads.starts[kHead] = result_.starts[kHead] / sharing;
      heads.sizes[kHead] = result_.sizes[kHead] / sharing;
      if (drops_keys) heads.sizes[kPosition] -= later_queries;
    }
    if (operands_.size() < (attention.cached ? 5U : 4U)) return;
    Cuboid& bias = operands_[3];
    const std::size_t rank = bias.sizes.size();
    if (rank > 0 && bias.sizes.back() > 1) bias.sizes.back() = operands_[1].sizes[kPosition];
    if (rank > 1) follow(bias, rank - 2, kPosition);
    if (rank > 2) follow(bias, rank - 3, kHead);
    if (rank > 3) follow(bias, rank - 4, kBatch);
  }

  Cuboid all_of(Value value) const { return {Ints(value.shape().size()), evaluate(value.shape(), symbols_)}; }
  std::size_t last_axis() const { return all_.sizes.size() - 1; }

  void widen(std::size_t axis) {
    result_.starts[axis] = 0;
    result_.sizes[axis] = all_.sizes[axis];
  }

  void widen_to_multiples(std::size_t axis, std::int64_t unit) {
    const std::int64_t end = round_up(result_.starts[axis] + result_.sizes[axis], unit);
    result_.starts[axis] -= result_.starts[axis] % unit;
    result_.sizes[axis] = end - result_.starts[axis];
  }

  /// Gives an axis of an operand the result's range, unless it broadcasts.
  void follow(Cuboid& operand, std::size_t axis, std::size_t result_axis) const {
    if (operand.sizes[axis] == 1) return;
    operand.starts[axis] = result_.starts[result_axis];
    operand.sizes[axis] = result_.sizes[result_axis];
  }

  void broadcast(Cuboid& operand, std::size_t whole_last_axes = 0) const {
    const std::size_t rank = operand.sizes.size(), added = all_.sizes.size() - rank;
    for (std::size_t axis = 0; axis + whole_last_axes < rank; ++axis) follow(operand, axis, added + axis);
  }

  void broadcast_from(std::size_t first) {
    for (Cuboid& operand : std::span(operands_).subspan(first)) broadcast(operand);
  }

  void along(const Ints& axes) {
    for (const std::int64_t axis : axes) widen(static_cast<std::size_t>(axis));
    broadcast_from(0);
  }

  void reduce() {
    for (std::size_t axis = 0; axis < all_.sizes.size(); ++axis) {
      if (all_.sizes[axis] > 1) follow(operands_[0], axis, axis);
    }
  }

  /// To the positions from `first` to `last` that exist, or else to the nearest.
  static void clip(Cuboid& operand, std::size_t axis, std::int64_t first, std::int64_t last) {
    if (operand.sizes[axis] == 0) return;
    const std::int64_t highest = operand.sizes[axis] - 1;
    operand.starts[axis] = std::clamp<std::int64_t>(first, 0, highest);
    operand.sizes[axis] = std::clamp<std::int64_t>(last, 0, highest) - operand.starts[axis] + 1;
  }

  void slide(Window& window, std::size_t axis, std::int64_t taps) {
    const std::int64_t stride = window.strides[axis - 1], reach = (taps - 1) * window.dilations[axis - 1];
    Dim& pad = window.pads_begin[axis - 1];
    const std::int64_t first = result_.starts[axis] * stride - pad.evaluate(symbols_);
    clip(operands_[0], axis, first, first + (result_.sizes[axis] - 1) * stride + reach);
    pad = operands_[0].starts[axis] - first;
  }

  /// Restricts all but a convolution's spatial axes, and returns how many groups are left.
  std::int64_t keep_groups(std::int64_t groups) {
    const std::size_t channel = last_axis();
    const std::int64_t outputs = all_.sizes[channel] / groups, inputs = operands_[1].sizes[channel];
    Cuboid& x = operands_[0];
    if (groups > 1) {
      widen_to_multiples(channel, outputs);
      x.starts[channel] = result_.starts[channel] / outputs * inputs;
      x.sizes[channel] = result_.sizes[channel] / outputs * inputs;
    }
    follow(x, 0, 0);
    follow(operands_[1], 0, channel);
    broadcast_from(2);
    return groups > 1 ? result_.sizes[channel] / outputs : 1;
  }

  const Bindings& symbols_;
  Op op_;
  Cuboid result_, all_;
  std::vector<Cuboid> operands_;
};

}  // namespace

Restriction restrict_to(const Node& node, const Cuboid& wanted, const Bindings& symbols) {
  return Restrictor(node, wanted, symbols).run();
}

}  // namespace kiln::reference
