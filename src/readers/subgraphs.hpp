// Builds the core's If and Loop, and works out the types of their results.
#pragma once

#include <array>
#include <functional>
#include <set>
#include <string>

#include "readers/formulas.hpp"

namespace kiln {

/// Tells the sizes that have a meaning outside a subgraph from those that only it knows.
class OuterSizes {
 public:
  /// The sizes of these values, and those that they hold.
  void add(const Values& values);
  bool has(const Dim& size) const;

 private:
  std::set<std::string> names_;
};

/// Constants and sizes are made again inside a subgraph, so that it can use their elements. Other values are passed.
bool is_passed(Value value);
/// What stands inside a subgraph for values from around it.
Values enter_subgraph(Builder& inner, const Values& shared);
/// Whether two values have one element type and rank.
bool is_same_kind(Value a, Value b);
/// 1 where `size` is 1, and else 0.
Dim is_one(Builder& b, const Dim& size);

/// The two branches of an If, while both are being built. Arrays hold the else branch first, so a bool indexes them.
class Branches {
 public:
  Branches(Builder& outer, Value condition, Values shared);

  Builder& builder(bool taken) { return builders_[taken]; }
  /// A branch's own view of the values that the branches share.
  const Values& seen(bool taken) const { return seen_[taken]; }
  const OuterSizes& outer_sizes() const { return outer_sizes_; }
  /// Whether both are one and the same constant or list of sizes, which then need not pass through the If.
  bool is_same_known(Value a, Value b) const;
  /// Adds the If, and returns its results.
  Values finish(const std::array<Values, 2>& results) &&;

 private:
  Dim merged_size(const Dim& if_not, const Dim& if_so);

  Builder& outer_;
  Value condition_;
  Values shared_;
  OuterSizes outer_sizes_;
  std::array<Builder, 2> builders_;
  std::array<Values, 2> seen_;
};

/// Builds one branch from its own view of the values that the branches share. A known condition leaves only its branch.
using Branch = std::function<Values(Builder& inner, const Values& shared, bool taken)>;
Values build_if(Builder& b, Value condition, const Values& shared, const Branch& branch);
/// The value of a condition that is the same in every run.
std::optional<bool> known_truth(Builder& b, Value condition);

struct Iteration {
  Value index, condition;
  Values carried, shared;
};
/// Returns the next condition, the carried values and then the values to stack. It may be called several times, as
/// sizes turn out to change from one iteration to the next.
using LoopBody = std::function<Values(Builder& inner, const Iteration& iteration)>;
/// Returns the carried values and then the stacked ones. The last `joined` are vectors, which are concatenated instead.
Values build_loop(Builder& b, Value limit, Value condition, const Values& carried, const Values& shared,
                  const LoopBody& body, int joined = 0);
/// A loop of exactly `count` iterations, whose body returns no condition.
Values build_counted_loop(Builder& b, const Dim& count, const Values& carried, const Values& shared,
                          const LoopBody& body, int joined = 0);

}  // namespace kiln
