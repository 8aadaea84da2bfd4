// Division, extremes and broadcasting of Dims, and the rules that keep their results canonical.
#include <algorithm>
#include <numeric>

#include "ir/dim_terms.hpp"
#include "support/format.hpp"

namespace kiln {
namespace {

std::optional<Term> divide_term(const Term& a, const Term& b) {
  if (b.coefficient != -1 && a.coefficient % b.coefficient != 0) return std::nullopt;
  Term quotient{floor_quotient(a.coefficient, b.coefficient), a.factors};
  for (const auto& factor : b.factors) {
    const auto same = std::find_if(quotient.factors.begin(), quotient.factors.end(),
                                   [&](const auto& atom) { return compare(*atom, *factor) == 0; });
    if (same == quotient.factors.end()) return std::nullopt;
    quotient.factors.erase(same);
  }
  return quotient;
}

/// Whole multiples of the divisor leave the quotient, so that equal sizes are written alike.
Dim floor_div_by_constant(const Dim& a, std::int64_t divisor) {
  std::vector<Term> whole, rest;
  std::int64_t common = divisor;
  for (const Term& term : terms_of(a)) {
    const bool leaves = term.factors.empty() || term.coefficient % divisor == 0;
    const std::int64_t quotient = leaves ? floor_quotient(term.coefficient, divisor) : 0;
    whole.push_back({quotient, term.factors});
    const std::int64_t remainder = term.coefficient % divisor;
    rest.push_back({leaves ? remainder + (remainder < 0 ? divisor : 0) : term.coefficient, term.factors});
    if (!term.factors.empty()) common = std::gcd(common, rest.back().coefficient % divisor);
  }
  for (Term& term : rest) term.coefficient = floor_quotient(term.coefficient, common);
  divisor /= common;
  const Dim outside = from_terms(std::move(whole)), inside = from_terms(rest);

  const auto bound = [&](std::int64_t v) {
    return v == Dim::kUnbounded || v == -Dim::kUnbounded ? v : floor_quotient(v, divisor);
  };
  const std::int64_t low = bound(inside.min()), high = bound(inside.max());
  if (low == high) return outside + low;
  // floor((floor(x / d) + c) / e) is floor((x + c * d) / (d * e)).
  const Dim offset = rest.back().factors.empty() ? rest.back().coefficient : 0;
  const Dim variable = inside - offset;
  if (const Atom* inner = as_atom(variable);
      inner && inner->kind == AtomKind::kFloorDiv && inner->operands[1].is_constant()) {
    return outside + floor_div(inner->operands[0] + offset * inner->operands[1], inner->operands[1] * divisor);
  }
  return outside + make_atom(AtomKind::kFloorDiv, {inside, divisor}, low, high);
}

/// The operands of `kind` applied to `a` and `b`: flattened, sorted and without repeats.
std::vector<Dim> flat_operands(AtomKind kind, const Dim& a, const Dim& b) {
  const auto parts = [kind](const Dim& side) {
    const Atom* atom = as_atom(side);
    return atom && atom->kind == kind ? std::span(atom->operands) : std::span(&side, 1);
  };
  std::vector<Dim> operands;
  std::ranges::set_union(parts(a), parts(b), std::back_inserter(operands),
                         [](const Dim& x, const Dim& y) { return compare(x, y) < 0; });
  return operands;
}

/// Where a term of `dim` is a Min or Max, `dim` is that extreme of what it would be with each operand in its place.
bool provably_non_negative(const Dim& dim, int depth) {
  if (dim.min() >= 0) return true;
  if (dim.max() < 0 || depth == 0) return false;
  for (const Term& term : dim.sum()->terms) {
    if (term.factors.size() != 1) continue;
    const Atom& atom = *term.factors[0];
    const Dim rest = dim - from_terms({term});
    const auto holds_with = [&](const Dim& operand) {
      return provably_non_negative(rest + operand * term.coefficient, depth - 1);
    };
    if (atom.kind == AtomKind::kMin || atom.kind == AtomKind::kMax) {
      const bool any = (atom.kind == AtomKind::kMax) == (term.coefficient > 0);
      return any ? std::any_of(atom.operands.begin(), atom.operands.end(), holds_with)
                 : std::all_of(atom.operands.begin(), atom.operands.end(), holds_with);
    }
    if (atom.kind == AtomKind::kFloorDiv && atom.operands[1].is_constant()) {
      // d * floor(x / d) lies between x - d + 1 and x, and an integer above -1 is not negative.
      const Dim &x = atom.operands[0], &d = atom.operands[1];
      return provably_non_negative(rest * d + (term.coefficient > 0 ? x - d + 1 : x) * term.coefficient + d - 1,
                                   depth - 1);
    }
  }
  return false;
}

}  // namespace

std::optional<Dim> exact_div(const Dim& a, const Dim& b) {
  if (b == 0) return std::nullopt;
  if (a == b) return 1;
  // Long division: the terms' order is a monomial order, so each step cancels the leading term.
  const Term lead = terms_of(b)[0];
  std::vector<Term> quotient;
  constexpr std::size_t kMostSteps = 256;
  for (Dim rest = a; rest != 0;) {
    const auto part = divide_term(terms_of(rest)[0], lead);
    if (!part || quotient.size() == kMostSteps) return std::nullopt;
    quotient.push_back(*part);
    rest = rest - from_terms({*part}) * b;
  }
  return from_terms(std::move(quotient));
}

Dim floor_div(const Dim& a, const Dim& b) {
  if (a.is_constant() && b.is_constant()) return floor_quotient(a.value(), b.value());
  if (b == 0) return 0;
  if (auto quotient = exact_div(a, b)) return *quotient;
  if (b.is_constant()) return b.value() < 0 ? floor_div(-a, -b) : floor_div_by_constant(a, b.value());
  const bool natural = a.min() >= 0 && b.min() >= 0;
  return make_atom(AtomKind::kFloorDiv, {a, b}, natural ? 0 : -Dim::kUnbounded, natural ? a.max() : Dim::kUnbounded);
}

Dim ceil_div(const Dim& a, const Dim& b) { return b.min() > 0 ? floor_div(a + b - 1, b) : -floor_div(-a, b); }
Dim mod(const Dim& a, const Dim& b) { return b == 0 ? 0 : a - floor_div(a, b) * b; }

bool provably_less_equal(const Dim& a, const Dim& b) {
  if (a.max() <= b.min()) return true;
  // Exporters write "to the end" as a huge constant, on which the algebra below would overflow.
  constexpr std::int64_t kHuge = std::int64_t{1} << 48;
  const auto is_huge = [](const Dim& d) { return d.is_constant() && (d.value() > kHuge || d.value() < -kHuge); };
  if (is_huge(a) || is_huge(b) || (a.is_constant() && b.is_constant())) return false;
  return provably_non_negative(b - a, 4);
}

Dim min(const Dim& a, const Dim& b) {
  if (provably_less_equal(a, b)) return a;
  if (provably_less_equal(b, a)) return b;
  return make_atom(AtomKind::kMin, flat_operands(AtomKind::kMin, a, b), std::min(a.min(), b.min()),
                   std::min(a.max(), b.max()));
}

Dim max(const Dim& a, const Dim& b) {
  if (provably_less_equal(a, b)) return b;
  if (provably_less_equal(b, a)) return a;
  return make_atom(AtomKind::kMax, flat_operands(AtomKind::kMax, a, b), std::max(a.min(), b.min()),
                   std::max(a.max(), b.max()));
}

Dim broadcast(const Dim& a, const Dim& b) {
  if (a == b || b == 1) return a;
  if (a == 1) return b;
  if (a.min() > 1 || a.max() < 1) return a;
  if (b.min() > 1 || b.max() < 1) return b;
  return make_atom(AtomKind::kBroadcast, flat_operands(AtomKind::kBroadcast, a, b), std::min(a.min(), b.min()),
                   std::max(a.max(), b.max()));
}

Dim scale_in_float(const Dim& size, const Dim& numerator, const Dim& denominator) {
  const auto scaled = [&](std::int64_t count) -> std::int64_t {
    constexpr float kHuge = 0x1p62F;
    if (count <= 0 || numerator.value() <= 0 || denominator.value() <= 0) return 0;
    const float scale = static_cast<float>(numerator.value()) / static_cast<float>(denominator.value());
    const float exact = static_cast<float>(count) * scale;
    return exact < kHuge ? static_cast<std::int64_t>(exact) : Dim::kUnbounded;
  };
  const std::vector<Dim> operands{size, numerator, denominator};
  if (!numerator.is_constant() || !denominator.is_constant()) {
    return make_atom(AtomKind::kScaled, operands, 0, Dim::kUnbounded);
  }
  if (size.is_constant()) return scaled(size.value());
  return make_atom(AtomKind::kScaled, operands, scaled(size.min()),
                   size.max() == Dim::kUnbounded ? Dim::kUnbounded : scaled(size.max()));
}

Dim apply_atom(AtomKind kind, const std::vector<Dim>& operands) {
  if (operands.size() < (kind == AtomKind::kScaled ? 3 : 2)) refuse("a symbolic size is malformed");
  if (kind == AtomKind::kScaled) return scale_in_float(operands[0], operands[1], operands[2]);
  if (kind == AtomKind::kBroadcast && operands.size() >= 4) {
    // By halves, since each step copies the operands so far.
    const auto middle = operands.begin() + std::ssize(operands) / 2;
    return broadcast(apply_atom(kind, {operands.begin(), middle}), apply_atom(kind, {middle, operands.end()}));
  }
  Dim result = operands[0];
  for (const Dim& next : std::span(operands).subspan(1)) {
    switch (kind) {
      case AtomKind::kFloorDiv:
        result = floor_div(result, next);
        break;
      case AtomKind::kMin:
        result = min(result, next);
        break;
      case AtomKind::kMax:
        result = max(result, next);
        break;
      default:
        result = broadcast(result, next);
    }
  }
  return result;
}

}  // namespace kiln
