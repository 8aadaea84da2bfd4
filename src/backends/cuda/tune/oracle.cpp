#include "backends/cuda/tune/oracle.hpp"

#include <algorithm>
#include <cmath>

#include "backends/cuda/tune/test_data.hpp"
#include "kiln/error.hpp"
#include "support/numeric.hpp"

namespace kiln::cuda {
namespace {

constexpr int kShakes = 12;

/// Four units in the last place of a 16-bit float. In FP32 it leaves room for long sums in any order.
double relative_limit(DType dtype, const Config& config) {
  constexpr double kFloat16 = 0x1p-8;
  if (dtype == DType::kFloat64) return 1e-9;
  if (dtype == DType::kFloat32) return config.precision == Precision::kTf32 ? kFloat16 : 1e-4;
  // Tensor cores keep only 13 bits of a sum of FP8 products.
  if (dtype == DType::kBFloat16 || is_fp8(dtype)) return 0x1p-5;
  // On the way to 8 bits, kernels take the quick functions that they take for FP16.
  return is_float(dtype) || is_8bit(dtype) ? kFloat16 : 0;
}

Tensor shaken(const Tensor& elements, Value value, const Ints& offsets, int shake, double amount) {
  std::vector<double> values = elements.to_doubles();
  for (std::size_t i = 0; i < values.size(); ++i) {
    std::uint64_t state = (offsets[i] * 4099 + value.id()) * kShakes + (shake - 1) / 2;
    state = next_random(state);
    values[i] *= (next_random(state) + shake) % 2 == 0 ? 1 + amount : 1 - amount;
  }
  return Tensor::from_doubles(elements.dtype(), elements.shape(), values);
}

}  // namespace

Oracle::Oracle(const Step& step, reference::Excerpts::Source inputs, const Bindings& symbols, const Config& config)
    : inputs_(std::move(inputs)), symbols_(symbols) {
  for (const Node* node : step.nodes) {
    for (const Value result : node->outputs()) limit_ = std::max(limit_, relative_limit(result.dtype(), config));
    for (const Value input : node->inputs) {
      if (is_float(input.dtype())) limit_ = std::max(limit_, relative_limit(input.dtype(), config));
    }
  }
}

std::optional<std::vector<double>> Oracle::evaluate(const Operand& output, const Ints& indices, std::int64_t budget,
                                                    int shake) const {
  const auto filter = [&](Value value, const Ints& offsets, Tensor& elements) {
    if (shake > 0 && is_float(value.dtype())) elements = shaken(elements, value, offsets, shake, limit_ / 4);
  };
  try {
    return reference::Excerpts(symbols_, inputs_, budget, filter).elements(output, indices).to_doubles();
  } catch (const Error&) {
    return std::nullopt;
  }
}

bool Oracle::are_close(double got, double wanted, double typical, DType dtype) const {
  // Random operands can be beyond what the model's own would be, and what a kernel makes of that is not specified.
  if (got == wanted || !std::isfinite(wanted)) return true;
  const double error = std::abs(got - wanted);
  if (!is_float(dtype)) return is_8bit(dtype) && error <= 1;
  // The two may round to neighbours, which matters in 8 bits and among subnormal numbers.
  const double middle = round_to(dtype, (got + wanted) / 2);
  return error <= limit_ * (std::abs(wanted) + typical) + 0x1p-126 ||
         (std::isfinite(got) && (middle == got || middle == wanted));
}

bool Oracle::is_within_reach(double got, const Operand& output, std::int64_t index, double typical) const {
  const std::optional<std::vector<double>> wanted = expected(output, {index});
  double reach = 0;
  for (int shake = 1; wanted && shake <= kShakes; ++shake) {
    const std::optional<std::vector<double>> moved = evaluate(output, {index}, kLargestBudget, shake);
    if (!moved || are_close(got, moved->front(), typical, output.dtype())) return true;
    reach = std::max(reach, 2 * std::abs(moved->front() - wanted->front()));
    if (std::abs(got - wanted->front()) <= reach) return true;
  }
  return false;
}

}  // namespace kiln::cuda
