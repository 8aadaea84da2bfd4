#include <algorithm>
#include <bit>
#include <cmath>

#include "support/numeric.hpp"

namespace kiln {

// A build reads every weight through this. Magnitudes order as their bits do, and in that form, in blocks of a fixed
// length, the compiler uses vectors.
float largest_finite_magnitude(std::span<const float> elements) {
  constexpr std::size_t kBlock = 64;
  constexpr std::int32_t kInfinity = 0x7f800000;
  std::int32_t largest = 0;
  const auto include = [&](float element) {
    const std::int32_t bits = std::bit_cast<std::int32_t>(element) & INT32_MAX;
    largest = std::max(largest, bits & -std::int32_t{bits < kInfinity});
  };
  for (; elements.size() >= kBlock; elements = elements.subspan(kBlock)) {
    for (std::size_t i = 0; i < kBlock; ++i) include(elements[i]);
  }
  std::ranges::for_each(elements, include);
  return std::bit_cast<float>(largest);
}

bool has_overflowed(const Tensor& from, const Tensor& to) {
  if (highest_of(from.dtype()) <= highest_of(to.dtype())) return false;
  const Tensor back = to.cast(DType::kFloat32);
  const std::span converted(back.as<const float>(), static_cast<std::size_t>(back.size()));
  if (std::ranges::all_of(converted, [](float x) { return std::isfinite(x); })) return false;
  const auto is_kept = [](double before, float after) { return std::isfinite(after) || !std::isfinite(before); };
  return !std::ranges::equal(from.to_doubles(), converted, is_kept);
}

}  // namespace kiln
