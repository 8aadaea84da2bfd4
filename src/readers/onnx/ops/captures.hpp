#pragma once

#include "readers/onnx/ops/call.hpp"

namespace kiln::onnx {

/// The values that a node's subgraphs take from around them.
class Captures {
 public:
  explicit Captures(const Call& call) : call_(call) {
    for (const std::string_view name : call.node().captures) items_.push_back(call.scope().find(name));
  }

  Values tensors() const { return values_in(items_); }

  /// Reads a subgraph as part of the graph around it.
  Items run_inline(std::string_view graph, const Items& arguments) const {
    return run_inside(call_.scope().builder(), tensors(), graph, arguments);
  }

  /// Reads a subgraph into `inner`, where `seen` starts with what stands for `tensors()`.
  Items run_inside(Builder& inner, const Values& seen, std::string_view graph, const Items& arguments) const {
    return call_.scope().run_subgraph(call_.node(), call_.graph(graph), inner, arguments, with_values(items_, seen));
  }

 private:
  const Call& call_;
  Items items_;
};

/// A loop that is written out has at most this many iterations.
constexpr std::int64_t kMostUnrolled = 10'000;

}  // namespace kiln::onnx
