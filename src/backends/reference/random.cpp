#include "backends/reference/random.hpp"

#include <cmath>
#include <limits>
#include <numbers>

#include "backends/reference/kernels.hpp"

namespace kiln::reference {
namespace {

template <class T>
std::array<T, 2> pair_from_bits(Distribution distribution, const std::array<std::uint64_t, 2>& bits) {
  // No more bits than T holds, since rounding could give 1.
  constexpr int kDigits = std::numeric_limits<T>::digits;
  const auto uniform = [](std::uint64_t word, int digits) {
    return static_cast<double>(word >> (64 - digits)) / static_cast<double>(std::uint64_t{1} << digits);
  };
  if (distribution == Distribution::kUniform) return {T(uniform(bits[0], kDigits)), T(uniform(bits[1], kDigits))};
  // The Box-Muller transform.
  const double radius = std::sqrt(-2 * std::log(1 - uniform(bits[0], 53)));
  const double angle = 2 * std::numbers::pi * uniform(bits[1], 53);
  return {T(radius * std::cos(angle)), T(radius * std::sin(angle))};
}

}  // namespace

std::array<std::uint64_t, 2> philox(std::uint64_t key, const std::array<std::uint64_t, 2>& counter) {
  const auto low = [](std::uint64_t word) { return static_cast<std::uint32_t>(word); };
  const auto high = [](std::uint64_t word) { return static_cast<std::uint32_t>(word >> 32); };
  std::uint32_t a = low(counter[0]), b = high(counter[0]), c = low(counter[1]), d = high(counter[1]);
  for (std::uint32_t round = 0; round < 10; ++round) {
    const std::uint64_t first = std::uint64_t{0xD2511F53} * a, second = std::uint64_t{0xCD9E8D57} * c;
    a = high(second) ^ b ^ (low(key) + round * 0x9E3779B9);
    b = low(second);
    c = high(first) ^ d ^ (high(key) + round * 0xBB67AE85);
    d = low(first);
  }
  return {std::uint64_t{b} << 32 | a, std::uint64_t{d} << 32 | c};
}

void draw_pairs(Distribution distribution, GeneratorState state, std::int64_t first, std::int64_t end,
                const TensorView& result) {
  const std::int64_t count = result.size();
  const auto fill = [&]<class T>(T* numbers) {
    for (std::int64_t i = first; i < end; ++i) {
      const auto pair =
          pair_from_bits<T>(distribution, philox(state.key, {static_cast<std::uint64_t>(i), state.draws}));
      numbers[2 * i] = pair[0];
      if (2 * i + 1 < count) numbers[2 * i + 1] = pair[1];
    }
  };
  result.dtype == DType::kFloat64 ? fill(result.as<double>()) : fill(result.as<float>());
}

void compute(const op::Random& op, const Invocation& call) {
  GeneratorState& state = *call.in[0].as<GeneratorState>();
  draw_pairs(op.distribution, state, 0, (call.out[0].size() + 1) / 2, call.out[0]);
  ++state.draws;
}

}  // namespace kiln::reference
