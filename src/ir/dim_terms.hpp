// The canonical form of a Dim: a polynomial over atoms.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "ir/attributes.hpp"
#include "ir/dim.hpp"

namespace kiln {

KILN_NAMED_ENUM(AtomKind, kSymbol, kFloorDiv, kMin, kMax, kBroadcast, kScaled)

/// A symbol, or a function of Dims that algebra cannot open up.
struct Atom {
  AtomKind kind = AtomKind::kSymbol;
  std::string name;
  std::vector<Dim> operands;
  std::int64_t min = 0, max = 0;
  std::uint64_t hash = 0;
  std::size_t complexity = 1;
};

struct Term {
  std::int64_t coefficient = 1;
  std::vector<std::shared_ptr<const Atom>> factors;  ///< Sorted; none in the constant term.
};

struct Dim::Sum {
  std::vector<Term> terms;  ///< Sorted by their factors, and none is zero.
  std::int64_t min = 0, max = 0;
  std::uint64_t hash = 0;
  std::size_t complexity = 0;  ///< Atoms, were it written out.
};

std::vector<Term> terms_of(const Dim& dim);
/// Sorts and merges `terms`.
Dim from_terms(std::vector<Term> terms);
/// The atom that `dim` consists of, if it is no more than that.
const Atom* as_atom(const Dim& dim);
/// An atom as it stands, with no simplification.
Dim make_atom(AtomKind kind, std::vector<Dim> operands, std::int64_t min, std::int64_t max, std::string name = {});
/// `kind` of `operands`, simplified.
Dim apply_atom(AtomKind kind, const std::vector<Dim>& operands);
/// A total order, which is the same in every process.
int compare(const Dim& a, const Dim& b);
int compare(const Atom& a, const Atom& b);

std::int64_t floor_quotient(std::int64_t a, std::int64_t b);

}  // namespace kiln
