#include <algorithm>
#include <cmath>
#include <random>

#include "kiln/config.hpp"
#include "support/format.hpp"
#include "support/numeric.hpp"

namespace kiln {
namespace {

Tensor random_array(DType dtype, const Ints& shape, std::pair<double, double> range, std::mt19937_64& random) {
  const Tensor values(DType::kFloat64, shape);
  const bool whole = !is_float(dtype);
  const double low = std::max(whole ? std::ceil(range.first) : range.first, lowest_of(dtype));
  const double high = std::min(whole ? std::floor(range.second) : range.second, highest_of(dtype));
  if (low > high) refuse("value_range holds no value of the type {}", to_string(dtype));
  for (double& value : std::span(values.as<double>(), values.size())) {
    // The standard distributions differ between libraries.
    const double uniform = static_cast<double>(random() >> 11) * 0x1p-53;
    value = whole ? low + std::floor(uniform * (high - low + 1)) : low + uniform * (high - low);
  }
  return values.cast(dtype);
}

}  // namespace

std::vector<Tensor> Input::generate(std::uint64_t seed) const {
  const auto first_of = [&](std::initializer_list<const std::optional<Ints>*> choices) {
    for (const auto* choice : choices) {
      if (*choice && std::ranges::all_of(**choice, [](std::int64_t size) { return size >= 0; })) return **choice;
    }
    refuse("cannot generate the input '{}': give it a whole `shape`, or `min` and `max`", printable(name));
  };
  const Ints smallest = first_of({&min, &shape, &opt, &max});
  const Ints largest = first_of({&max, &shape, &opt, &min});
  if (smallest.size() != largest.size())
    refuse("the input '{}' has a `min` and a `max` of different ranks", printable(name));
  Ints usual = smallest;
  for (std::size_t i = 0; i < usual.size(); ++i) usual[i] += (largest[i] - smallest[i] + 1) / 2;
  std::mt19937_64 random(seed);
  std::vector<Tensor> arrays;
  for (const Ints& sizes : {smallest, opt.value_or(usual), largest}) {
    arrays.push_back(
        random_array(dtype.value_or(DType::kFloat32), sizes, value_range.value_or(std::pair(0.0, 1.0)), random));
  }
  return arrays;
}

}  // namespace kiln
