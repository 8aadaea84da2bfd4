#pragma once

#include <cstddef>
#include <map>
#include <unordered_set>

#include "ir/graph.hpp"

namespace kiln {

/// The constants that a graph and its subgraphs read in more than one place. One kernel's packed copy of such a
/// constant does not make the original needless.
class SharedConstants {
 public:
  explicit SharedConstants(const Graph& graph) { add(graph); }
  /// Whether `tensor` is one of them, or a part of one.
  bool contains(const Tensor& tensor) const;

 private:
  void add(const Graph& graph);

  std::unordered_set<const void*> seen_, decoded_;
  std::map<const std::byte*, const std::byte*> shared_;  ///< From their starts to their ends.
};

}  // namespace kiln
