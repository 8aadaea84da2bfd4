// Sizes that take a detour through floats. Floats hold sizes below 2^24 exactly, and their halves and quarters too; any
// other quotient is rounded, but never across a whole number, so it may still be floored.
#include <bit>
#include <cmath>

#include "ir/size_arithmetic.hpp"

namespace kiln {
namespace {

constexpr int kMostVisitedNodes = 64;

struct Fraction {
  Dim top, bottom = 1;  ///< `bottom` is not negative.

  bool is_exact() const {
    return bottom.is_constant() && std::has_single_bit(static_cast<std::uint64_t>(bottom.value()));
  }
  Dim truncated() const { return floor_div(max(top, 0), bottom) - floor_div(max(-top, 0), bottom); }
};
using Fractions = std::vector<Fraction>;

std::optional<Fraction> exact_fraction(double value) {
  for (std::int64_t bottom = 1; bottom <= 64 && std::abs(value) < 1e6; bottom *= 2) {
    const double top = value * static_cast<double>(bottom);
    if (top == std::floor(top)) return Fraction{static_cast<std::int64_t>(top), bottom};
  }
  return std::nullopt;
}

std::optional<Fraction> combine_fractions(BinaryFn fn, const Fraction& a, const Fraction& b) {
  if (!a.is_exact() || !b.is_exact() || std::max(a.bottom.value(), b.bottom.value()) > 64) return std::nullopt;
  const Dim left = a.top * b.bottom, right = b.top * a.bottom, bottom = a.bottom * b.bottom;
  switch (fn) {
    case BinaryFn::kAdd:
      return Fraction{left + right, bottom};
    case BinaryFn::kSub:
      return Fraction{left - right, bottom};
    case BinaryFn::kMin:
      return Fraction{min(left, right), bottom};
    case BinaryFn::kMax:
      return Fraction{max(left, right), bottom};
    case BinaryFn::kMul:
      return Fraction{a.top * b.top, bottom};
    case BinaryFn::kDiv:
      return right.min() >= 0 ? std::optional(Fraction{left, right}) : std::nullopt;
    default:
      return std::nullopt;
  }
}

std::optional<Fractions> fractions_of(Value value, int& budget) {
  const bool is_wide = value.dtype() == DType::kFloat32 || value.dtype() == DType::kFloat64;
  const Dim count = product(value.shape());
  if (--budget < 0 || !count.is_constant() || count.value() > kMostTrackedElements) return std::nullopt;
  Fractions result;
  if (const std::optional<Shape> sizes = tracked_elements(value)) {
    for (const Dim& size : *sizes) {
      if (size.is_constant() && (size.value() >= 1 << 24 || size.value() <= -(1 << 24))) return std::nullopt;
      result.push_back({size});
    }
    return result;
  }
  if (!is_wide || value.is_weight()) return std::nullopt;
  if (value.as<op::Concat>() && value.rank() == 1) {
    for (const Value part : value.node().inputs) {
      const std::optional<Fractions> more = fractions_of(part, budget);
      if (!more) return std::nullopt;
      result.insert(result.end(), more->begin(), more->end());
    }
    return result;
  }
  if (const Tensor* literal = value.constant()) {
    for (const double element : literal->to_doubles()) {
      const std::optional<Fraction> fraction = exact_fraction(element);
      if (!fraction) return std::nullopt;
      result.push_back(*fraction);
    }
    return result;
  }
  if (value.as<op::Cast>() || value.as<op::Reshape>()) return fractions_of(value.input(0), budget);
  if (const auto* unary = value.as<op::Unary>();
      unary && (unary->fn == UnaryFn::kFloor || unary->fn == UnaryFn::kCeil)) {
    const std::optional<Fractions> operand = fractions_of(value.input(0), budget);
    if (!operand) return std::nullopt;
    for (const auto& [top, bottom] : *operand) {
      result.push_back({unary->fn == UnaryFn::kFloor ? floor_div(top, bottom) : ceil_div(top, bottom)});
    }
    return result;
  }
  const auto* binary = value.as<op::Binary>();
  if (!binary || value.rank() > 1) return std::nullopt;
  const auto a = fractions_of(value.input(0), budget), b = fractions_of(value.input(1), budget);
  if (!a || !b) return std::nullopt;
  for (std::size_t i = 0; std::ssize(result) < count.value(); ++i) {
    const std::optional<Fraction> fraction = combine_fractions(binary->fn, (*a)[i % a->size()], (*b)[i % b->size()]);
    if (!fraction) return std::nullopt;
    result.push_back(*fraction);
  }
  return result;
}

}  // namespace

std::optional<Shape> truncated_float_sizes(Value value) {
  int budget = kMostVisitedNodes;
  const std::optional<Fractions> fractions = fractions_of(value, budget);
  if (!fractions) return std::nullopt;
  Shape sizes;
  for (const Fraction& fraction : *fractions) sizes.push_back(fraction.truncated());
  return sizes;
}

std::optional<std::pair<Shape, Shape>> float_size_quotients(Value value) {
  int budget = kMostVisitedNodes;
  const std::optional<Fractions> fractions = fractions_of(value, budget);
  if (!fractions) return std::nullopt;
  std::pair<Shape, Shape> quotients;
  for (const auto& [top, bottom] : *fractions) {
    quotients.first.push_back(top);
    quotients.second.push_back(bottom);
  }
  return quotients;
}

}  // namespace kiln
