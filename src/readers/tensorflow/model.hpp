#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "readers/tensorflow/bundle.hpp"
#include "readers/tensorflow/locate.hpp"
#include "readers/tensorflow/messages.hpp"

namespace kiln::tensorflow {

/// One way to call a SavedModel. Both lists are sorted by key.
struct Signature {
  struct Entry {
    std::string key, tensor;
    std::int64_t type_code = 0;
    std::optional<Ints> shape;
  };
  std::vector<Entry> inputs, outputs;
};

/// A graph with its variables, and the signature that the settings choose.
class Model {
 public:
  Model(ModelFiles files, const ReadContext& context);

  const ReadContext& context() const { return context_; }
  /// Whether a custom op takes nodes of this type.
  bool is_custom(std::string_view op) const { return context_.is_custom && context_.is_custom(std::string(op)); }
  const GraphDef& graph() const { return graph_; }
  const std::optional<Signature>& signature() const { return signature_; }

  /// The value of a Const node.
  Tensor constant(const NodeDef& node);
  /// Refuses a model whose nodes are built too often in all, as those of deeply nested loops are.
  void count_built_node();
  /// Warns once, however often the node is built.
  void leave_out_assertion(const std::string& node, std::string_view why);
  /// A variable's saved value, and the name that its author gave it.
  std::pair<std::string, Tensor> variable(const NodeDef& node);

 private:
  void map_variables();

  const ReadContext& context_;
  ModelFiles files_;
  Message meta_graph_;
  GraphDef graph_;
  std::optional<Signature> signature_;
  std::optional<Bundle> bundle_;
  struct Saved {
    std::string key, name;
  };
  std::map<const NodeDef*, Saved> saved_;
  std::map<const NodeDef*, Tensor> constants_;
  std::set<std::string> left_out_;
  std::int64_t repeated_bytes_ = 0, built_nodes_ = 0;
};

}  // namespace kiln::tensorflow
