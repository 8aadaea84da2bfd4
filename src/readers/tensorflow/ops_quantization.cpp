// Simulated quantisation. With constant ranges and at most 8 bits it becomes Quantize and Dequantize, whose scales an
// INT8 engine uses. The ranges are worked out in the graph, so in float32 as TensorFlow does, and then folded.
#include <cmath>
#include <limits>

#include "readers/tensorflow/call.hpp"

namespace kiln::tensorflow {
namespace {

/// The values (q - zero) * step, for the integers q from `low` to `high`.
struct Grid {
  Value step, zero;
  double low, high;
  bool ties_up;
};

double level_count(std::int64_t bits) {
  if (bits < 1 || bits > 32) refuse("'num_bits' is {}", bits);
  return std::ldexp(1.0, static_cast<int>(bits));
}

Value round_half_up(Builder& b, Value x) { return unary(b, UnaryFn::kFloor, add(b, x, 0.5)); }

Value round_to_step(Builder& b, Value x, const Grid& grid) {
  const Value steps = mul(b, x, unary(b, UnaryFn::kReciprocal, grid.step));
  return mul(b, grid.ties_up ? round_half_up(b, steps) : unary(b, UnaryFn::kRound, steps), grid.step);
}

Value snap(Builder& b, Value x, Grid grid) {
  const auto step = b.known_value(grid.step), zero = b.known_value(grid.zero);
  const bool fits = step && zero && grid.high - grid.low <= 255;
  if (fits) {
    grid.step = b.literal(*step);
    grid.zero = b.literal(*zero);
  }
  if (!fits || grid.high - grid.low < 255) {
    const auto end = [&](double q) { return mul(b, sub(b, q, grid.zero), grid.step); };
    x = minimum(b, maximum(b, x, end(grid.low)), end(grid.high));
  }
  // Quantize would take ties to even.
  if (!fits || grid.ties_up) x = round_to_step(b, x, grid);
  if (!fits) return x;
  // As int8, so that a symmetric range has the zero point 0.
  const Value shifted = cast(b, sub(b, grid.zero, grid.high > 127 ? 128.0 : 0.0), DType::kInt8);
  const Value zero_point = b.literal(b.known_value(shifted).value());
  return b.add(op::Dequantize{}, {b.add(op::Quantize{}, {x, grid.step, zero_point}), grid.step, zero_point});
}

Value convert_fake_quant(Call& c) {
  Builder& b = c.b;
  const bool given = c.inputs.size() > 1;
  const Value least = given ? c.in(1) : scalar(b, DType::kFloat32, c.def.real("min", -6));
  const Value most = given ? c.in(2) : scalar(b, DType::kFloat32, c.def.real("max", 6));
  const double low = c.def.flag("narrow_range") ? 1 : 0, high = level_count(c.def.integer("num_bits", 8)) - 1;
  // An empty range gives zeros, as the least step does.
  const Value step = maximum(b, divide(b, sub(b, most, least), high - low), double{std::numeric_limits<float>::min()});
  // The range is nudged so that zero lies on the grid.
  const Value zero = round_half_up(b, clip(b, sub(b, low, divide(b, least, step)), low, high));
  return snap(b, c.in(0), {step, zero, low, high, true});
}

Value convert_quantize_and_dequantize(Call& c) {
  Builder& b = c.b;
  const Value x = c.in(0);
  const bool third = c.node.op.ends_with("V3"), is_signed = c.def.flag("signed_input", true);
  const double levels = level_count(third ? c.integer(3) : c.def.integer("num_bits", 8));
  const double low = is_signed ? (c.def.flag("narrow_range") ? 1 : 0) - levels / 2 : 0;
  const double high = (is_signed ? levels / 2 : levels) - 1;
  const std::int64_t axis = c.def.integer("axis", -1);
  const auto limit = [&](int input, const char* attribute, ReduceFn fn) {
    if (!c.def.flag("range_given", third)) {
      Ints axes = axis_range(0, x.rank());
      std::erase(axes, axis);
      return reduce(b, fn, x, axes, axis >= 0);
    }
    if (c.inputs.size() == 1) return scalar(b, x.dtype(), c.def.real(attribute));
    return axis >= 0 ? along_axis(b, c.in(input), axis, x.rank()) : c.in(input);
  };
  // The step with which the grid covers both ends of the range.
  Value step = divide(b, limit(2, "input_max", ReduceFn::kMax), high);
  if (low < 0) step = maximum(b, step, divide(b, limit(1, "input_min", ReduceFn::kMin), low));
  step = maximum(b, step, double{std::numeric_limits<float>::min()});
  const Grid grid{step, scalar(b, x.dtype(), 0), low, high, c.def.text("round_mode") == "HALF_UP"};
  // Only a given range clamps, so negative values outlive an unsigned grid without one.
  return is_signed || c.def.flag("range_given", third) ? snap(b, x, grid) : round_to_step(b, x, grid);
}

constexpr OpRule kQuantizationRules[] = {
    {"FakeQuantWithMinMaxArgs", convert_fake_quant},
    {"FakeQuantWithMinMaxVars", convert_fake_quant},
    {"FakeQuantWithMinMaxVarsPerChannel", convert_fake_quant},
    {"QuantizeAndDequantize", convert_quantize_and_dequantize},
    {"QuantizeAndDequantizeV2", convert_quantize_and_dequantize},
    {"QuantizeAndDequantizeV3", convert_quantize_and_dequantize},
    {"QuantizeAndDequantizeV4", convert_quantize_and_dequantize},
};

}  // namespace

std::span<const OpRule> quantization_rules() { return kQuantizationRules; }

}  // namespace kiln::tensorflow
