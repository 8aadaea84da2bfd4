// Fourier transforms, as products with a table of sines and cosines, and window functions.
#include <numbers>

#include "ir/limits.hpp"
#include "readers/onnx/ops/common.hpp"

namespace kiln::onnx {
namespace {

/// The table grows with the square of the length.
constexpr std::int64_t kLongestTransform = 8192;

/// 2 pi * turns / period, in float64.
Value angle_of(Builder& b, Value turns, const Dim& period) {
  return divide(b, mul(b, cast(b, turns, DType::kFloat64), 2 * std::numbers::pi),
                dim_scalar(b, period, DType::kFloat64));
}

/// [..., samples, 1 or 2] to [..., bins, 2]. Samples past `length` are dropped, and missing ones are zeros.
Value fourier(Builder& b, Value signal, const Dim& length, const Dim& bins, bool inverse) {
  constexpr std::string_view kTooLong = "a Fourier transform is longer than is supported";
  if (length.min() > kLongestTransform) refuse_form(kTooLong);
  b.require(length, Relation::kLessEqual, kLongestTransform,
            format("{}. In Python, fallback=\"onnxruntime\" runs it if `exclude` names its node", kTooLong));
  const Dim used = min(signal.dim(-2), length), &parts = signal.dim(-1);
  if (parts != 1 && parts != 2) refuse("the signal's last axis must have size 1 or 2, not {}", to_string(parts));
  const Value turns = mul(b, counting(b, used, 0, 2), counting(b, bins, 1, 2));
  const Value angle = angle_of(b, binary(b, BinaryFn::kMod, turns, dim_scalar(b, length)), inverse ? length : -length);
  const Value cos = cast(b, unary(b, UnaryFn::kCos, angle), signal.dtype());
  const Value sin = cast(b, unary(b, UnaryFn::kSin, angle), signal.dtype());
  Value table = stack(b, {cos, sin}, 2);
  if (parts == 2) table = stack(b, {table, stack(b, {unary(b, UnaryFn::kNeg, sin), cos}, 2)}, 1);
  const Value rows = flatten(b, narrow(b, signal, -2, 0, used), signal.rank() - 2);
  const Value y = matmul(b, rows, reshape(b, table, {used * parts, bins * 2}));
  return reshape(b, y, joined(sizes_between(signal, 0, signal.rank() - 2), {bins, 2}));
}

Value dft_op(Builder& b, const Call& c) {
  expect_rank(c[0], 2, kMaxRank, "the input");
  const int axis =
      normalize_axis(c.optional(2) ? c.known_integer(2) : c.integer("axis", c.opset() < 20 ? 1 : -2), c[0].rank());
  Value x = move_axis(b, widen(b, c[0]), axis, -2);
  const bool inverse = c.flag("inverse"), one_sided = c.flag("onesided"), to_real = inverse && one_sided;
  const Dim length = c.optional(1) ? c.dim(1, 1) : to_real ? (x.dim(-2) - 1) * 2 : x.dim(-2);
  const Dim half = floor_div(length, 2) + 1;
  if (to_real) {  // Each bin stands for its mirror image too, unless it is its own.
    x = narrow(b, x, -2, 0, min(x.dim(-2), half));
    const Value doubled = mul(b, counting(b, x.dim(-2), 0, 2), 2.0);
    x = where(b, equal_to(b, binary(b, BinaryFn::kMod, doubled, dim_scalar(b, length)), 0.0), x, add(b, x, x));
  }
  Value y = fourier(b, x, length, one_sided && !inverse ? half : length, inverse);
  if (inverse) y = divide(b, to_real ? narrow(b, y, -1, 0, 1) : y, dim_scalar(b, length, y.dtype()));
  return cast(b, move_axis(b, y, -2, axis), c[0].dtype());
}

Value stft_op(Builder& b, const Call& c) {
  const Value signal = widen(b, c[0].rank() == 2 ? unsqueeze(b, c[0], {2}) : c[0]);
  expect_rank(signal, 3, "the signal");
  const Dim step = c.dim(1, 1), length = c.optional(2) ? c[2].dim(0) : c.optional(3) ? c.dim(3, 1) : signal.dim(1);
  const Value starts = mul(b, counting(b, floor_div(signal.dim(1) - length, step) + 1, 0, 2), dim_scalar(b, step));
  Value frames = gather(b, signal, add(b, starts, counting(b, length)), 1);
  if (c.optional(2)) frames = mul(b, frames, along_axis(b, widen(b, c[2]), 2, 4));
  const Dim bins = c.flag("onesided", true) ? floor_div(length, 2) + 1 : length;
  return cast(b, fourier(b, frames, length, bins, false), c[0].dtype());
}

/// a0 - a1 cos(t) + a2 cos(2 t)
Value cosine_window(Builder& b, const Call& c, double a0, double a1, double a2) {
  const Dim size = c.dim(0, 0);
  const Value angle = angle_of(b, counting(b, size), c.flag("periodic", true) ? size : size - 1);
  const Value first = sub(b, a0, mul(b, unary(b, UnaryFn::kCos, angle), a1));
  const Value window = add(b, first, mul(b, unary(b, UnaryFn::kCos, add(b, angle, angle)), a2));
  return cast(b, window, c.dtype("output_datatype", DType::kFloat32));
}

Value hamming_op(Builder& b, const Call& c) {
  const double alpha = c.opset() < 29 ? 25.0 / 46 : 0.54;
  return cosine_window(b, c, c.real("alpha", alpha), c.real("beta", 1 - alpha), 0);
}

/// Triangles whose corners are evenly spaced on the mel scale, and then rounded down to whole bins.
Value mel_weights_op(Builder& b, const Call& c) {
  const auto number = [&](std::size_t i) { return cast(b, c.scalar(i), DType::kFloat64); };
  const auto mel = [&](Value hertz) { return unary(b, UnaryFn::kLog, add(b, divide(b, hertz, 700.0), 1.0)); };
  const auto steps = [&](const Dim& count) { return cast(b, counting(b, count), DType::kFloat64); };
  const Dim bands = c.dim(0, 0);
  const Value step = divide(b, sub(b, mel(number(4)), mel(number(3))), add(b, number(0), 2.0));
  const Value mels = add(b, mul(b, steps(bands + 2), step), mel(number(3)));
  const Value hertz = mul(b, sub(b, unary(b, UnaryFn::kExp, mels), 1.0), 700.0);
  const Value corners = unary(b, UnaryFn::kFloor, divide(b, mul(b, hertz, add(b, number(1), 1.0)), number(2)));
  const Value bin = unsqueeze(b, steps(floor_div(c.dim(1, 0), 2) + 1), {1}), peak = narrow(b, corners, 0, 1, bands);
  const Value foot =
      where(b, less_than(b, bin, peak), narrow(b, corners, 0, 0, bands), narrow(b, corners, 0, 2, bands));
  const Value width = maximum(b, unary(b, UnaryFn::kAbs, sub(b, foot, peak)), 1.0);
  const Value weights = maximum(b, sub(b, 1.0, divide(b, unary(b, UnaryFn::kAbs, sub(b, bin, peak)), width)), 0.0);
  return cast(b, weights, c.dtype("output_datatype", DType::kFloat32));
}

}  // namespace

Rules signal_rules() {
  return {
      {"DFT", dft_op, "axis inverse onesided"},
      {"STFT", stft_op, "onesided"},
      {"MelWeightMatrix", mel_weights_op, "output_datatype"},
      {"HannWindow", [](Builder& b, const Call& c) { return cosine_window(b, c, 0.5, 0.5, 0); },
       "output_datatype periodic"},
      {"BlackmanWindow", [](Builder& b, const Call& c) { return cosine_window(b, c, 0.42, 0.5, 0.08); },
       "output_datatype periodic"},
      {"HammingWindow", hamming_op, "output_datatype periodic alpha beta"},
  };
}

}  // namespace kiln::onnx
