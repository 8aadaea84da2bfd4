// Unpack and Pack.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "backends/reference/kernels.hpp"
#include "ir/packed_weights.hpp"
#include "support/format.hpp"
#include "support/numeric.hpp"
#include "support/parallel.hpp"

namespace kiln::reference {
namespace {

using Quad = float __attribute__((vector_size(16)));

/// The values that a block's codes stand for: (0 ... top - zero) * scale.
struct Levels {
  float scale = 0, zero = 0, top = 0;

  /// The codes nearest to `x`, less the zero point.
  Quad steps(Quad x) const {
    constexpr float kRounder = 0x1.8p23F;
    const Quad nearest = x * (1 / scale) + kRounder - kRounder;
    const Quad low = Quad{} - zero, high = low + top;
    const Quad raised = nearest > low ? nearest : low;
    return raised < high ? raised : high;
  }
};

float sum_of(Quad x) { return x[0] + x[1] + x[2] + x[3]; }

/// Never zero or subnormal, so that it can be divided by.
float storable_scale(float scale) { return bfloat16_to_float(float_to_bfloat16(std::max(scale, 0x1p-120F))); }

struct Fit {
  Levels levels;
  float error = HUGE_VALF;
  float best_scale = 0;  ///< For the same codes, by least squares.
};

/// Errors are in units of `unit`, which keeps their squares in range.
Fit fit_of(std::span<const Quad> block, const Levels& levels, float unit) {
  Quad error = {}, along = {}, squares = {};
  for (const Quad x : block) {
    const Quad steps = levels.steps(x), miss = (steps * levels.scale - x) * (1 / unit);
    error += miss * miss;
    along += steps * x;
    squares += steps * steps;
  }
  return {levels, sum_of(error), sum_of(along) / std::max(sum_of(squares), 1.0F)};
}

/// With 16 levels it pays to search: a scale near the one that just spans the block often lies closer to its elements.
Levels search_levels(std::span<const Quad> block, float low, float high) {
  constexpr float kTop = 15;
  const float spanning = storable_scale(high / kTop - low / kTop);
  Fit best;
  const auto consider = [&](float scale, float zero) {
    const Fit fit = fit_of(block, {scale, zero, kTop}, spanning);
    if (fit.error < best.error || best.levels.top == 0) best = fit;
  };
  for (const float factor : {1.0F, 1.06F, 1.03F, 0.98F, 0.96F, 0.94F, 0.92F, 0.9F}) {
    const float scale = storable_scale(spanning * factor);
    consider(scale, std::clamp(std::floor((kTop - (low + high) / scale) / 2 + 0.5F), 0.0F, kTop));
  }
  consider(storable_scale(best.best_scale), best.levels.zero);
  return best.levels;
}

Levels choose_levels(std::span<const Quad> block, int bits) {
  Quad lows = {}, highs = {}, poison = {};
  for (const Quad x : block) {
    lows = x < lows ? x : lows;
    highs = x > highs ? x : highs;
    poison += x * 0;
  }
  if (std::isnan(sum_of(poison))) refuse("weights that are infinite or NaN cannot be packed");
  const float low = std::min({lows[0], lows[1], lows[2], lows[3]});
  const float high = std::max({highs[0], highs[1], highs[2], highs[3]});
  if (bits == 4) return search_levels(block, low, high);
  return {storable_scale(std::max(high, -low) / 126.5F), 128, 255};  // Half a step spare, as the scale is rounded.
}

void pack_rows(const op::Pack& op, const Invocation& call, std::int64_t first, std::int64_t end) {
  const TensorView& in = call.in[0];
  const std::int64_t depth = in.shape[1], blocks = call.out[1].shape[1], quads = op.block / 4;
  std::vector<Quad> padded(blocks * quads);
  auto* codes = call.out[0].as<std::uint8_t>() + first * call.out[0].shape[1];
  for (std::int64_t row = first, at = first * blocks; row < end; ++row) {
    convert_elements(address_of(in, row * depth), in.dtype, padded.data(), DType::kFloat32, depth);
    for (std::int64_t index = 0; index < blocks; ++index, ++at) {
      const std::span<const Quad> block = std::span(padded).subspan(index * quads, quads);
      const Levels levels = choose_levels(block, op.bits);
      call.out[1].as<std::uint16_t>()[at] = float_to_bfloat16(levels.scale);
      if (op.bits == 4) call.out[2].as<std::uint8_t>()[at] = static_cast<std::uint8_t>(levels.zero);
      for (const Quad x : block) {
        const Quad code = levels.steps(x) + levels.zero;
        for (int i = 0; i < 4; i += 8 / op.bits) {
          *codes++ = static_cast<std::uint8_t>(op.bits == 4 ? code[i] + 16 * code[i + 1] : code[i]);
        }
      }
    }
  }
}

}  // namespace

void compute(const op::Unpack& op, const Invocation& call) {
  const std::vector<double> scales = load<double>(call.in[1]);
  const std::vector<double> zeros = call.in.size() > 2 ? load<double>(call.in[2]) : std::vector<double>();
  const TensorView &codes = call.in[0], &out = call.out[0];
  const std::int64_t blocks = call.in[1].shape[1];
  std::vector<double> values(op.depth);
  for (std::int64_t row = 0; row < out.shape[0]; ++row) {
    const std::uint8_t* bytes = codes.as<std::uint8_t>() + row * codes.shape[1];
    for (std::int64_t k = 0; k < op.depth; ++k) {
      const std::int64_t block = row * blocks + k / op.block;
      values[k] = (code_at(bytes, k, op.bits) - (zeros.empty() ? 1 << (op.bits - 1) : zeros[block])) * scales[block];
    }
    store(values, {address_of(out, row * op.depth), out.dtype, {op.depth}});
  }
}

void compute(const op::Pack& op, const Invocation& call) {
  constexpr std::int64_t kElementsOfATask = 1 << 16;
  const std::int64_t rows = call.in[0].shape[0], step = ceil_div(kElementsOfATask, call.in[0].shape[1]);
  for_each_in_parallel(static_cast<std::size_t>(ceil_div(rows, step)), [&](std::size_t task) {
    const std::int64_t first = static_cast<std::int64_t>(task) * step;
    pack_rows(op, call, first, std::min(first + step, rows));
  });
}

}  // namespace kiln::reference
