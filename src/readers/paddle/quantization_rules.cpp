// Paddle's quantisation. Its scales are largest magnitudes rather than steps, its zero points are never read, and it
// keeps quantised values in float tensors.
#include <algorithm>
#include <cmath>

#include "readers/paddle/rules.hpp"

namespace kiln::paddle {
namespace {

struct Grid {
  Value step, zero;
  double lowest, highest;
};

Grid quantization_grid(Builder& b, const Call& c, Value magnitudes, std::int64_t default_axis) {
  const std::int64_t bits = c.integer("bit_length", 8);
  if (bits < 2 || bits > 8) unsupported(format("quantisation to {} bits", bits));
  const double highest = c.real("qmax", (1 << (bits - 1)) - 1);
  if (highest > INT8_MAX) unsupported("quantisation to 8-bit floats");
  const std::optional<Tensor> known = b.known_value(magnitudes);
  if (!known) unsupported("a scale that is computed at run time");
  std::vector<double> steps = known->to_doubles();
  for (double& step : steps) step = (step <= 1e-30 ? step + 1e-6 : step) / highest;

  const std::int64_t axis = c.integer("quant_axis", default_axis), count = std::ssize(steps);
  if (count != 1 && (axis < 0 || c[0].dim(axis) != count))
    unsupported(format("{} scales for {}", count, to_string(c[0].type())));
  Ints shape(count == 1 ? 0 : c[0].rank() - axis, 1);
  if (count != 1) shape[0] = count;
  const DType dtype = is_float(c[0].dtype()) ? c[0].dtype() : DType::kFloat32;
  // Every rounding but to even clamps before it scales, which leaves the lowest code unused.
  const double lowest =
      c.integer("round_type", c.type().starts_with("fake")) == 0 ? c.real("qmin", -highest - 1) : -highest;
  return {b.literal(Tensor::from_doubles(dtype, shape, steps)), scalar(b, DType::kInt8, 0), lowest, highest};
}

Value quantize_to(Builder& b, Value x, const Grid& grid) {
  if (grid.lowest > INT8_MIN) x = maximum(b, x, mul(b, grid.step, grid.lowest));
  if (grid.highest < INT8_MAX) x = minimum(b, x, mul(b, grid.step, grid.highest));
  return b.add(op::Quantize{}, {x, grid.step, grid.zero});
}

Value quantize_rule(Builder& b, const Call& c) {
  return c.flag("only_observer") ? c[0] : cast(b, quantize_to(b, c[0], quantization_grid(b, c, c[1], 0)), c[0].dtype());
}

/// The int8 values behind a float tensor, if it is known to hold nothing else.
Value as_bytes(Builder& b, Value x) {
  if (x.dtype() == DType::kInt8) return x;
  if (x.as<op::Cast>() && x.input(0).dtype() == DType::kInt8) return x.input(0);
  if (!x.constant()) return {};
  const std::vector<double> values = x.constant()->to_doubles();
  const auto is_byte = [](double value) {
    return value == std::trunc(value) && value >= INT8_MIN && value <= INT8_MAX;
  };
  if (!std::all_of(values.begin(), values.end(), is_byte)) return {};
  b.pin(x);
  return b.literal(x.constant()->cast(DType::kInt8));
}

Value dequantize_rule(Builder& b, const Call& c) {
  if (c.flag("only_observer")) return c[0];
  const Grid grid = quantization_grid(b, c, c[1], 0);
  const Value bytes = as_bytes(b, c[0]);
  return bytes ? b.add(op::Dequantize{}, {bytes, grid.step, grid.zero}) : mul(b, c[0], grid.step);
}

/// What quantisation-aware training leaves: the scale is an operand, or for weights their own largest magnitude.
Value fake_quantize_rule(Builder& b, const Call& c) {
  Value magnitudes = c.optional(1);
  if (!magnitudes) {
    Ints axes = axis_range(0, c[0].rank());
    if (c.type().starts_with("fake_channel")) std::erase(axes, c.integer("quant_axis", 0));
    magnitudes = reduce(b, ReduceFn::kMax, unary(b, UnaryFn::kAbs, c[0]), axes, false);
  }
  const Grid grid = quantization_grid(b, c, magnitudes, 0);
  return b.add(op::Dequantize{}, {quantize_to(b, c[0], grid), grid.step, grid.zero});
}

}  // namespace

std::vector<Rule> quantization_rules() {
  return {
      {"quantize_linear", quantize_rule, "X Scale ZeroPoint InAccum InState > Y"},
      {"dequantize_linear", dequantize_rule, "X Scale ZeroPoint InAccum InState > Y"},
      {"fake_quantize_dequantize_moving_average_abs_max|fake_quantize_dequantize_abs_max|"
       "fake_channel_wise_quantize_dequantize_abs_max",
       fake_quantize_rule, "X InScale InAccum InState"},
      {"moving_average_abs_max_scale", identity_rule, "X InAccum InState"},
  };
}

}  // namespace kiln::paddle
