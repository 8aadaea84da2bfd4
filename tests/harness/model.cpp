#include <algorithm>
#include <cmath>

#include "backends/reference/reference.hpp"
#include "harness/harness.hpp"
#include "support/format.hpp"
#include "support/numeric.hpp"

namespace kiln::harness {
namespace {

/// SplitMix64, scaled to [0, 1).
double next_uniform(std::uint64_t& state) {
  std::uint64_t bits = state += 0x9e3779b97f4a7c15;
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
  return static_cast<double>((bits ^ (bits >> 31)) >> 11) * 0x1p-53;
}

}  // namespace

Tensor random_tensor(DType dtype, const Ints& shape, Range range, std::uint64_t seed) {
  const bool whole = !is_float(dtype);
  if (range.high < range.low) range = whole ? Range{-128, 255} : Range{-1, 1};
  const double low = std::max(range.low, lowest_of(dtype)), high = std::min(range.high, highest_of(dtype));
  const Tensor values(kF64, shape);
  for (double& value : std::span(values.as<double>(), values.size())) {
    value = whole ? low + std::floor(next_uniform(seed) * (high - low + 1)) : low + next_uniform(seed) * (high - low);
  }
  return values.cast(dtype);
}

Model::Model() : Builder(reference::evaluate) {
  config.optimization_level = 0;
  config.timing_cache = "";
}

Dim Model::dynamic(const std::string& name, const Ints& values) {
  const auto [least, most] = std::minmax_element(values.begin(), values.end());
  sizes_.emplace_back(name, values);
  config.dims[name] = {*least, values[0], *most};
  return Dim::symbol(name, *least);
}

Value Model::input(DType dtype, const Shape& shape, Range range) {
  feeds_.push_back({{dtype, shape}, range});
  return input(format("x{}", feeds_.size() - 1), feeds_.back().type);
}

Value Model::input(const Tensor& data) {
  const Value value = input(data.dtype(), to_shape(data.shape()));
  feeds_.back().data = data;
  return value;
}

Value Model::weight(DType dtype, const Ints& shape, Range range) {
  const int number = weight_count_++;
  return weight(format("w{}", number), random_tensor(dtype, shape, range, 1000 + number));
}

void Model::output(Value value) { output(format("y{}", output_count_++), value); }

std::vector<std::vector<Tensor>> Model::feeds() const {
  std::size_t count = 1;
  for (const auto& [name, values] : sizes_) count = std::max(count, values.size());
  std::vector<std::vector<Tensor>> runs(count);
  std::uint64_t seed = 0;
  for (std::size_t run = 0; run < count; ++run) {
    Bindings symbols;
    for (const auto& [name, values] : sizes_) symbols.set(name, values[run % values.size()]);
    for (const auto& [type, range, data] : feeds_) {
      runs[run].push_back(data ? *data : random_tensor(type.dtype, evaluate(type.shape, symbols), range, ++seed));
    }
  }
  return runs;
}

}  // namespace kiln::harness
