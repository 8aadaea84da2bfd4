#include "backends/cuda/ops/attention/bias_place.hpp"

#include "backends/cuda/ops/generator.hpp"
#include "passes/match.hpp"

namespace kiln::cuda {
namespace {

/// Adds `digit`, which walks a row-major tensor of the window's shape, as digits that walk the window.
bool add_digit(BiasPlace& place, Digit digit) {
  const Shape &shape = place.window.shape, dense = dense_strides(shape);
  for (std::size_t axis = shape.size(); axis-- > 0;) {
    const std::optional<Dim> step = exact_div(digit.stride, dense[axis]);
    if (!step || !step->is_constant() || step->value() < 1) continue;
    const std::optional<Dim> room = exact_div(shape[axis], *step);
    if (!room || *room == 1) continue;
    const bool fits = provably_less_equal(digit.size, *room);
    const std::optional<Dim> rest = exact_div(digit.size, *room);
    if (!fits && !rest) return false;
    if (const Dim stride = *step * place.window.strides[axis]; stride != 0) {
      place.digits.push_back({digit.axis, digit.below, fits ? digit.size : *room, stride});
    }
    if (fits) return true;
    digit = {digit.axis, digit.below * *room, *rest, digit.stride * *room};
  }
  return false;
}

/// Each as large as the node's result. Empty for a node of another kind.
std::vector<Operand> operand_windows(const Node& node) {
  if (const auto* gather = node.op.as<op::GatherElements>()) {
    Operand data = strided(node.inputs[0]);
    data.shape = node.output().shape();
    data.strides[gather->axis] = 0;
    return {data, strided(node.inputs[1])};
  }
  if (!is_elementwise(node.op) && !is_view(node.op)) return {};
  ElementwiseWork work = elementwise_work(node)[0];
  for (Operand& input : work.inputs) input = broadcast_to(input, work.output.shape);
  return work.inputs;
}

}  // namespace

Shape scores_shape(const Node& attention) {
  const Shape& q = attention.inputs[0].shape();
  return {q[0], q[2], q[1], attention.inputs[1].dim(1)};
}

BiasPlace place_of_bias(const Node& attention) {
  BiasPlace place{broadcast_to(strided(attention.inputs[3]), scores_shape(attention)), {}};
  for (std::size_t axis = 0; axis < 4; ++axis) {
    const Dim &size = place.window.shape[axis], &stride = place.window.strides[axis];
    if (size != 1 && stride != 0) place.digits.push_back({axis, 1, size, stride});
  }
  return place;
}

std::optional<std::vector<BiasPlace>> operand_places(const BiasPlace& place) {
  if (place.window.offset != 0 || product(place.window.buffer.shape()) == 0) return std::nullopt;
  std::vector<BiasPlace> places;
  for (const Operand& window : operand_windows(place.window.buffer.node())) {
    places.push_back({window, {}});
    for (const Digit& digit : place.digits) {
      if (!add_digit(places.back(), digit)) return std::nullopt;
    }
  }
  return places.empty() ? std::nullopt : std::optional(places);
}

}  // namespace kiln::cuda
