// Builds the core's If and Loop, and works out the types of their results.
#pragma once

#include <functional>

#include "readers/formulas.hpp"

namespace kiln {

/// Builds one branch from its own view of the values that the branches share.
using Branch = std::function<Values(Builder& inner, const Values& shared, bool taken)>;
Values build_if(Builder& b, Value condition, const Values& shared, const Branch& branch);

struct Iteration {
  Value index, condition;
  Values carried, shared;
};
/// Returns the next condition, the carried values and then the values to stack. It may be called several times, as
/// sizes turn out to change from one iteration to the next.
using LoopBody = std::function<Values(Builder& inner, const Iteration& iteration)>;
/// Returns the carried values and then the stacked ones.
Values build_loop(Builder& b, Value limit, Value condition, const Values& carried, const Values& shared,
                  const LoopBody& body);
/// A loop of exactly `count` iterations, whose body returns no condition.
Values build_counted_loop(Builder& b, const Dim& count, const Values& carried, const Values& shared,
                          const LoopBody& body);

}  // namespace kiln
