#pragma once

#include <array>
#include <compare>
#include <deque>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "readers/tensorflow/messages.hpp"

namespace kiln::tensorflow {

/// One output of a node.
struct Edge {
  int node = 0, output = 0;
  auto operator<=>(const Edge&) const = default;
};

/// A node that only passes each input on to the output of the same number. A call becomes one when it is inlined.
inline constexpr std::string_view kForward = "IdentityN";

/// A node that stands for a function's argument or a loop's variable. It is always cut.
inline constexpr std::string_view kArgument = "_Arg";

/// A dropout mask that keeps everything. Its input is its shape.
inline constexpr std::string_view kKeepAll = "_KeepAll";

inline bool is_assertion(std::string_view op) { return op == "Assert" || op == "CheckNumerics"; }

/// A loop whose condition and body lie in the graph itself, between these edges.
struct Frame {
  std::vector<Edge> variables, next;
  Edge condition;
};

/// Merge nodes that one condition decides, as an If. Its inputs are the condition and then the `captured` edges, and
/// its outputs are the two of each Merge.
struct Merges {
  std::vector<Edge> captured;
  std::array<std::vector<Edge>, 2> results;  ///< By the condition's value.
  std::vector<bool> is_true_first;           ///< For each Merge, whether its input 0 is that of the true branch.
};

struct FlatNode {
  const NodeDef* def = nullptr;
  std::string name;  ///< Its own name, with its callers' before it only if that is needed to make it unique.
  std::string_view op;
  std::vector<Edge> inputs = {};
  std::vector<int> controls = {};
  int scope = 0;
  bool linked = false;
  bool is_conditional = false;                ///< Whether it is an assertion that runs only in one branch of a Switch.
  std::shared_ptr<const Frame> frame = {};    ///< Of a While that has no functions.
  std::shared_ptr<const Merges> merges = {};  ///< Of an If that has none.
};

/// A graph or a function with its calls inlined. A node is linked, and a call inlined, only when first asked for, so
/// that nothing is demanded of the parts that the outputs do not need.
class FlatGraph {
 public:
  /// A function's arguments are nodes 0, 1, ... and are cut. `prefix` starts every name.
  FlatGraph(const GraphDef& library, const Body& body, const std::string& prefix = {});

  FlatNode& node(int id);
  /// A node as it stands, which has no inputs yet if it is not linked.
  const FlatNode& peek(int id) const { return nodes_[id]; }
  int size() const { return static_cast<int>(nodes_.size()); }
  /// A function's arguments and results.
  std::vector<Edge> arguments() const { return scopes_[0].arguments; }
  std::vector<Edge> results() { return results_of(0); }

  /// The tensor "name" or "name:k", among the nodes inlined so far.
  std::optional<Edge> find(std::string_view tensor) const;
  /// The same, but refuses a missing one.
  Edge at(std::string_view tensor) const;
  std::string name_of(Edge edge) const;

  /// Makes an edge an input: nothing behind it is visited on its account.
  void cut(Edge edge) { cuts_.insert(edge); }
  FlatGraph without_cuts() const;
  bool is_cut(Edge edge) const { return cuts_.contains(edge) || nodes_[edge.node].op == kArgument; }
  /// Where an edge's value is made or fed, past forwarding nodes, and with `past_copies` past Identity and its like.
  Edge source(Edge edge, bool past_copies = false);

  enum class Follow { kData, kDataAndControl };
  enum Mark : char { kNew, kOpen, kDone };
  /// The nodes that `roots` need, each after those that it needs. Nodes marked in `seen` are left out, and the others
  /// are marked. Refuses a cycle.
  std::vector<int> needed(const std::vector<Edge>& roots, Follow follow, std::vector<char>& seen);
  std::vector<int> needed(const std::vector<Edge>& roots, Follow follow = Follow::kData);

 private:
  struct Scope {
    const Body* body;
    std::string prefix;
    std::vector<Edge> arguments;
    int first_node, depth;
  };

  int instantiate(const Body& body, const std::string& prefix, std::vector<Edge> arguments, int depth);
  void link(FlatNode& node);
  int position(const Scope& scope, std::string_view name) const;
  Edge resolve(const Scope& scope, std::string_view reference);
  int first_output(int id, std::string_view output_name);
  std::vector<Edge> results_of(int scope);

  const GraphDef* library_;
  std::deque<FlatNode> nodes_;
  std::deque<Scope> scopes_;
  std::unordered_map<std::string, int> ids_;
  std::unordered_map<int, std::string_view> only_output_;  ///< The one output name seen of a node that lists none.
  std::set<Edge> cuts_;
  std::int64_t called_nodes_ = 0;
};

}  // namespace kiln::tensorflow
