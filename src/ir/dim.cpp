// Dims as polynomials: their canonical form, bounds and values.
#include <algorithm>

#include "ir/dim_terms.hpp"
#include "support/format.hpp"
#include "support/hash.hpp"

namespace kiln {
namespace {

constexpr std::size_t kMostAtoms = 4096;
constexpr std::int64_t kNoBound = Dim::kUnbounded;

[[noreturn]] void refuse_overflow() { refuse("a size overflows 64 bits"); }

std::int64_t checked_add(std::int64_t a, std::int64_t b) {
  if (__builtin_add_overflow(a, b, &a)) refuse_overflow();
  return a;
}

std::int64_t checked_mul(std::int64_t a, std::int64_t b) {
  if (__builtin_mul_overflow(a, b, &a)) refuse_overflow();
  return a;
}

std::int64_t saturated(__int128 value) {
  return static_cast<std::int64_t>(std::clamp<__int128>(value, -kNoBound, kNoBound));
}

struct Interval {
  std::int64_t min, max;

  Interval operator+(Interval other) const {
    return {min == -kNoBound || other.min == -kNoBound ? -kNoBound : saturated(__int128{min} + other.min),
            max == kNoBound || other.max == kNoBound ? kNoBound : saturated(__int128{max} + other.max)};
  }
  Interval operator*(Interval other) const {
    const auto [low, high] = std::minmax(
        {__int128{min} * other.min, __int128{min} * other.max, __int128{max} * other.min, __int128{max} * other.max});
    return {saturated(low), saturated(high)};
  }
};

template <class T>
int three_way(const T& a, const T& b) {
  return a < b ? -1 : b < a ? 1 : 0;
}

/// Terms of higher degree come first, so the constant is last.
int compare_factors(const Term& a, const Term& b) {
  if (a.factors.size() != b.factors.size()) return three_way(b.factors.size(), a.factors.size());
  for (std::size_t i = 0; i < a.factors.size(); ++i) {
    if (const int order = compare(*a.factors[i], *b.factors[i])) return order;
  }
  return 0;
}

std::optional<std::int64_t> evaluate_atom(const Atom& atom, const Bindings& bindings) {
  if (atom.kind == AtomKind::kSymbol) return bindings.find(atom.name);
  auto result = atom.operands[0].try_evaluate(bindings);
  if (atom.kind == AtomKind::kScaled) {
    const auto top = atom.operands[1].try_evaluate(bindings), bottom = atom.operands[2].try_evaluate(bindings);
    return result && top && bottom ? std::optional(scale_in_float(*result, *top, *bottom).value()) : std::nullopt;
  }
  for (std::size_t i = 1; i < atom.operands.size() && result; ++i) {
    const auto next = atom.operands[i].try_evaluate(bindings);
    if (!next) return std::nullopt;
    switch (atom.kind) {
      case AtomKind::kFloorDiv:
        result = floor_quotient(*result, *next);
        break;
      case AtomKind::kMin:
        result = std::min(*result, *next);
        break;
      case AtomKind::kMax:
        result = std::max(*result, *next);
        break;
      default:
        result = *result == 1 ? next : result;
    }
  }
  return result;
}

void collect_symbols(const Dim& dim, std::vector<Dim>& found) {
  if (dim.is_constant()) return;
  for (const Term& term : dim.sum()->terms) {
    for (const auto& atom : term.factors) {
      for (const Dim& operand : atom->operands) collect_symbols(operand, found);
      if (atom->kind == AtomKind::kSymbol) found.push_back(as_atom(dim) ? dim : from_terms({{1, {atom}}}));
    }
  }
}

/// Bindings are sorted by name.
auto place_of(auto& entries, std::string_view symbol) {
  return std::partition_point(entries.begin(), entries.end(), [&](const auto& entry) { return entry.first < symbol; });
}

std::string atom_text(const Atom& atom) {
  if (atom.kind == AtomKind::kSymbol) return atom.name;
  std::vector<std::string> operands;
  for (const Dim& operand : atom.operands) {
    const bool bracket = atom.kind == AtomKind::kFloorDiv && !operand.is_constant() && !as_atom(operand);
    operands.push_back(bracket ? format("({})", to_string(operand)) : to_string(operand));
  }
  if (atom.kind == AtomKind::kFloorDiv) return format("floor({})", join(operands, "/"));
  return format("{}({})", lowercase(to_string(atom.kind)), join(operands));
}

}  // namespace

void Bindings::set(std::string_view symbol, std::int64_t value) {
  const auto place = place_of(entries_, symbol);
  if (place != entries_.end() && place->first == symbol) {
    place->second = value;
  } else {
    entries_.emplace(place, symbol, value);
  }
}

std::optional<std::int64_t> Bindings::find(std::string_view symbol) const {
  const auto place = place_of(entries_, symbol);
  return place != entries_.end() && place->first == symbol ? std::optional(place->second) : std::nullopt;
}

std::int64_t floor_quotient(std::int64_t a, std::int64_t b) {
  if (b == 0) return 0;
  if (b == -1) return checked_mul(a, -1);
  return a / b - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0);
}

int compare(const Atom& a, const Atom& b) {
  if (&a == &b) return 0;
  if (a.kind != b.kind) return three_way(a.kind, b.kind);
  if (a.kind == AtomKind::kSymbol) return a.name.compare(b.name);
  if (a.hash != b.hash) return three_way(a.hash, b.hash);
  if (a.operands.size() != b.operands.size()) return three_way(a.operands.size(), b.operands.size());
  for (std::size_t i = 0; i < a.operands.size(); ++i) {
    if (const int order = compare(a.operands[i], b.operands[i])) return order;
  }
  return 0;
}

int compare(const Dim& a, const Dim& b) {
  if (a.is_constant() != b.is_constant()) return a.is_constant() ? 1 : -1;
  if (a.is_constant()) return three_way(a.value(), b.value());
  if (a.sum() == b.sum()) return 0;
  if (a.hash() != b.hash()) return three_way(a.hash(), b.hash());
  const auto &left = a.sum()->terms, &right = b.sum()->terms;
  if (left.size() != right.size()) return three_way(left.size(), right.size());
  for (std::size_t i = 0; i < left.size(); ++i) {
    if (const int order = compare_factors(left[i], right[i])) return order;
    if (const int order = three_way(left[i].coefficient, right[i].coefficient)) return order;
  }
  return 0;
}

std::vector<Term> terms_of(const Dim& dim) {
  if (!dim.is_constant()) return dim.sum()->terms;
  return dim.value() == 0 ? std::vector<Term>{} : std::vector<Term>{{dim.value(), {}}};
}

Dim from_terms(std::vector<Term> terms) {
  std::stable_sort(terms.begin(), terms.end(), [](const Term& a, const Term& b) { return compare_factors(a, b) < 0; });
  Dim::Sum sum;
  for (Term& term : terms) {
    if (!sum.terms.empty() && compare_factors(sum.terms.back(), term) == 0) {
      sum.terms.back().coefficient = checked_add(sum.terms.back().coefficient, term.coefficient);
    } else {
      sum.terms.push_back(std::move(term));
    }
  }
  std::erase_if(sum.terms, [](const Term& term) { return term.coefficient == 0; });
  if (sum.terms.empty()) return 0;
  if (sum.terms[0].factors.empty()) return sum.terms[0].coefficient;

  Interval bounds{0, 0};
  for (const Term& term : sum.terms) {
    Interval part{term.coefficient, term.coefficient};
    sum.hash = mix_hash(sum.hash, static_cast<std::uint64_t>(term.coefficient));
    for (const auto& atom : term.factors) {
      part = part * Interval{atom->min, atom->max};
      sum.hash = mix_hash(sum.hash, atom->hash);
      sum.complexity += atom->complexity;
    }
    bounds = bounds + part;
  }
  if (sum.complexity > kMostAtoms)
    refuse("a symbolic size has more than {} parts; give the inputs fixed shapes", kMostAtoms);
  sum.min = bounds.min;
  sum.max = bounds.max;
  return Dim(std::make_shared<const Dim::Sum>(std::move(sum)));
}

const Atom* as_atom(const Dim& dim) {
  if (dim.is_constant() || dim.sum()->terms.size() != 1) return nullptr;
  const Term& term = dim.sum()->terms[0];
  return term.coefficient == 1 && term.factors.size() == 1 ? term.factors[0].get() : nullptr;
}

Dim make_atom(AtomKind kind, std::vector<Dim> operands, std::int64_t min, std::int64_t max, std::string name) {
  Atom atom{kind, std::move(name), std::move(operands), min, max};
  atom.hash = checksum(atom.name, static_cast<std::uint64_t>(kind));
  for (const Dim& operand : atom.operands) {
    atom.hash = mix_hash(atom.hash, operand.hash());
    atom.complexity += operand.is_constant() ? 0 : operand.sum()->complexity;
  }
  return from_terms({{1, {std::make_shared<const Atom>(std::move(atom))}}});
}

Dim Dim::symbol(std::string name, std::int64_t min, std::int64_t max) {
  return make_atom(AtomKind::kSymbol, {}, min, max, std::move(name));
}

Dim::Dim(std::shared_ptr<const Sum> sum) : sum_(std::move(sum)) {}
Dim::Dim(const Dim& other) = default;
Dim::Dim(Dim&& other) noexcept = default;
Dim& Dim::operator=(const Dim& other) = default;
Dim& Dim::operator=(Dim&& other) noexcept = default;
Dim::~Dim() = default;

std::int64_t Dim::value() const {
  if (sum_) refuse("the size {} must be fixed here, but it is dynamic; give the inputs fixed shapes", to_string(*this));
  return constant_;
}

std::string_view Dim::symbol_name() const {
  const Atom* atom = as_atom(*this);
  return atom ? std::string_view(atom->name) : std::string_view();
}

std::vector<Dim> Dim::symbols() const {
  std::vector<Dim> found;
  collect_symbols(*this, found);
  std::ranges::sort(found, {}, &Dim::symbol_name);
  found.erase(std::unique(found.begin(), found.end()), found.end());
  return found;
}

std::int64_t Dim::min() const { return sum_ ? sum_->min : constant_; }
std::int64_t Dim::max() const { return sum_ ? sum_->max : constant_; }
std::size_t Dim::hash() const { return sum_ ? sum_->hash : mix_hash(1, static_cast<std::uint64_t>(constant_)); }
bool Dim::operator==(const Dim& other) const { return compare(*this, other) == 0; }

std::optional<std::int64_t> Dim::try_evaluate(const Bindings& bindings) const {
  if (!sum_) return constant_;
  std::int64_t total = 0;
  for (const Term& term : sum_->terms) {
    std::int64_t part = term.coefficient;
    for (const auto& atom : term.factors) {
      const auto factor = evaluate_atom(*atom, bindings);
      if (!factor) return std::nullopt;
      part = checked_mul(part, *factor);
    }
    total = checked_add(total, part);
  }
  return total;
}

std::int64_t Dim::evaluate(const Bindings& bindings) const {
  const auto result = try_evaluate(bindings);
  if (!result) fail("the size {} is not known before the run", to_string(*this));
  return *result;
}

Dim operator+(const Dim& a, const Dim& b) {
  if (a.is_constant() && b.is_constant()) return checked_add(a.value(), b.value());
  if (a == 0 || b == 0) return a == 0 ? b : a;
  std::vector<Term> terms = terms_of(a);
  for (Term& term : terms_of(b)) terms.push_back(std::move(term));
  return from_terms(std::move(terms));
}

Dim operator*(const Dim& a, const Dim& b) {
  if (a.is_constant() && b.is_constant()) return checked_mul(a.value(), b.value());
  if (a == 1 || b == 1) return a == 1 ? b : a;
  const std::vector<Term> right = terms_of(b);
  std::vector<Term> terms;
  for (const Term& x : terms_of(a)) {
    for (const Term& y : right) {
      if (terms.size() > kMostAtoms) refuse_overflow();
      Term& term = terms.emplace_back(Term{checked_mul(x.coefficient, y.coefficient), {}});
      std::merge(x.factors.begin(), x.factors.end(), y.factors.begin(), y.factors.end(),
                 std::back_inserter(term.factors), [](const auto& p, const auto& q) { return compare(*p, *q) < 0; });
    }
  }
  return from_terms(std::move(terms));
}

Dim operator-(const Dim& a) { return a * -1; }
Dim operator-(const Dim& a, const Dim& b) { return a + -b; }

std::string to_string(const Dim& dim) {
  if (dim.is_constant()) return std::to_string(dim.value());
  std::string text;
  for (const Term& term : dim.sum()->terms) {
    std::vector<std::string> factors;
    const std::string number = std::to_string(term.coefficient).substr(term.coefficient < 0 ? 1 : 0);
    if (number != "1" || term.factors.empty()) factors.push_back(number);
    for (const auto& atom : term.factors) factors.push_back(atom_text(*atom));
    text += term.coefficient < 0 ? (text.empty() ? "-" : " - ") : (text.empty() ? "" : " + ");
    text += join(factors, "*");
  }
  return text;
}

Shape to_shape(std::span<const std::int64_t> sizes) { return {sizes.begin(), sizes.end()}; }

bool is_static(std::span<const Dim> shape) {
  return std::all_of(shape.begin(), shape.end(), [](const Dim& dim) { return dim.is_constant(); });
}

Ints static_sizes(std::span<const Dim> shape) {
  Ints sizes;
  for (const Dim& dim : shape) sizes.push_back(dim.value());
  return sizes;
}

Ints evaluate(std::span<const Dim> shape, const Bindings& bindings) {
  Ints sizes(shape.size());
  for (std::size_t i = 0; i < shape.size(); ++i) sizes[i] = shape[i].evaluate(bindings);
  return sizes;
}

Dim product(std::span<const Dim> shape) {
  Dim total = 1;
  for (const Dim& dim : shape) total = total * dim;
  return total;
}

Shape dense_strides(std::span<const Dim> shape) {
  Shape strides(shape.size(), 1);
  for (std::size_t i = shape.size(); i > 1; --i) strides[i - 2] = strides[i - 1] * shape[i - 1];
  return strides;
}

std::string to_string(std::span<const Dim> shape) {
  std::vector<std::string> parts;
  for (const Dim& dim : shape) parts.push_back(to_string(dim));
  return format("[{}]", printable(join(parts)));
}

}  // namespace kiln
