#pragma once

#include "backends/reference/reference.hpp"
#include "harness/harness.hpp"
#include "passes/passes.hpp"
#include "support/format.hpp"

namespace kiln::harness {

inline Graph optimized(const Define& define) {
  Model model;
  define(model);
  PassContext context;
  context.evaluator = reference::evaluate;
  return optimize(std::move(model).finish(), context);
}

/// The ops that do work, in order: reshapes, inputs and constants are left out.
inline std::string working_ops(const Graph& graph) {
  std::vector<std::string> names;
  for (const Node* node : graph.nodes()) {
    if (!node->inputs.empty() && !node->op.is<op::Reshape>()) names.emplace_back(node->op.name());
  }
  return join(names, " ");
}

/// Expects these ops after optimisation, and the unoptimised graph's answers.
inline void expect_ops(const std::string& ops, const Define& define) {
  const Graph graph = optimized(define);
  EXPECT_EQ(working_ops(graph), ops) << to_string(graph);
  check("reference", define);
}

/// A padded convolution as a reader writes it for channels-first data.
inline Value conv_nchw(Model& m, Value x, std::int64_t channels, std::int64_t kernel = 3) {
  Window window = Window::plain(2);
  window.pads_begin = window.pads_end = {kernel / 2, kernel / 2};
  const Value weights = m.weight(x.dtype(), {channels, x.dim(1).value(), kernel, kernel});
  return to_channels_first(m, m.add(op::Conv{window}, {to_channels_last(m, x), to_channels_last(m, weights)}));
}

inline Value dense_layer(Model& m, Value x, std::int64_t width) {
  const Value sums = matmul(m, x, m.weight(x.dtype(), {x.dim(-1).value(), width}));
  return add(m, sums, m.weight(x.dtype(), {width}));
}

}  // namespace kiln::harness
