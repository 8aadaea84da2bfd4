#pragma once

#include <cstddef>
#include <unordered_map>
#include <vector>

#include "passes/match.hpp"

namespace kiln {

/// The most nodes in one Program, and the most operands. Kernels keep a pointer and strides for each in registers.
constexpr std::size_t kMaxFusedNodes = 32, kMaxFusedOperands = 12;

/// An op that only turns 8-bit integers into floats. Each reader repeats it, so that the floats are never stored.
bool is_widening(const Node& node);
/// An upper bound on the operands that fusing `node` adds, its first aside.
std::size_t added_operands(const Node& node);

/// Strings element-wise nodes of the old graph into one Program.
class FusedProgram {
 public:
  explicit FusedProgram(Rewriter& rewriter) : rewriter_(rewriter) {}

  /// Makes input 0 the sums of `product`, and runs the epilogue that it has.
  void start_with_product(const Node& product);
  /// Nodes come in running order; the last one gives the result.
  void append(const Node& node);
  Program finish(Value result) &&;
  /// In the new graph; after a product's own two.
  const std::vector<Value>& operands() const { return operands_; }

 private:
  int read(Value old, bool may_inline);

  Rewriter& rewriter_;
  Program program_;
  std::vector<Value> operands_;
  std::unordered_map<Value, int> computed_;
  int first_input_ = 0;
};

}  // namespace kiln
