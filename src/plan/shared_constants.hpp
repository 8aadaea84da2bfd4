#pragma once

#include <unordered_set>

#include "ir/graph.hpp"

namespace kiln {

/// The constants that a graph and its subgraphs read in more than one place. One kernel's packed copy of such a
/// constant does not make the original needless.
class SharedConstants {
 public:
  explicit SharedConstants(const Graph& graph) { add(graph); }
  bool contains(const Tensor& tensor) const { return shared_.contains(tensor.data()); }

 private:
  void add(const Graph& graph);

  std::unordered_set<const void*> seen_, shared_;
};

}  // namespace kiln
