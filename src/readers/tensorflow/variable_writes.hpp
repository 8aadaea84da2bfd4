// Which variables a node changes, itself or in the functions that it runs.
#pragma once

#include <map>
#include <set>
#include <string_view>

#include "readers/tensorflow/messages.hpp"

namespace kiln::tensorflow {

class VariableWrites {
 public:
  explicit VariableWrites(const GraphDef& library) : library_(library) {}

  /// The positions of the inputs that `node` writes to. An If's `idle_branch` does not count.
  std::set<std::size_t> written_inputs(const NodeDef& node, std::string_view idle_branch = {}, int depth = 0);

 private:
  const std::set<std::size_t>& written_arguments(const Body& function, int depth);

  const GraphDef& library_;
  std::map<const Body*, std::set<std::size_t>> known_;
};

}  // namespace kiln::tensorflow
