// The -symbol.json file, from before 0.9 to 1.9.
#include <algorithm>
#include <charconv>
#include <cmath>
#include <numeric>

#include "ir/limits.hpp"
#include "readers/dataflow/json.hpp"
#include "readers/mxnet/formats.hpp"
#include "readers/mxnet/rules.hpp"

namespace kiln::mxnet {
namespace {

/// Adds "3", "3L", "1e-05", "True" or, as NaN, "None".
bool add_python_number(Attribute& attribute, std::string_view word) {
  if (word.ends_with('L')) word.remove_suffix(1);
  const std::string lower = lowercase(word);
  const auto parses = [&](auto& value) {
    const auto [end, error] = std::from_chars(lower.data(), lower.data() + lower.size(), value);
    return error == std::errc() && end == lower.data() + lower.size();
  };
  std::int64_t whole = lower == "true";
  double real = NAN;
  if (lower == "true" || lower == "false" || parses(whole)) return attribute.add_integer(whole), true;
  if (lower == "none" || parses(real)) return attribute.add_real(real), true;
  return false;
}

/// Every attribute is the text of a Python value.
Attribute parse_python_value(const std::string& text) {
  Attribute attribute{text};
  std::string bare = text;
  std::erase_if(bare, [](char c) { return std::string_view("()[] ").find(c) != std::string_view::npos; });
  for (const std::string_view word : words(bare, ',')) {
    if (!add_python_number(attribute, word)) return {text};
  }
  return attribute;
}

/// A node without its edges.
Operation parse_node(const Json& node) {
  Operation operation{as_text(node.at("name")), as_text(node.at("op"))};
  for (const char* key : {"param", "attr", "attrs"}) {
    if (!node.contains(key) || !node.at(key).is_object()) continue;
    for (const auto& [name, value] : node.at(key).items()) {
      const std::string& text = as_text(value);
      // None means the default, but for the axis of a sort, where it means all elements.
      if (text == "None") {
        operation.attributes[name + "_is_none"].add_integer(1);
      } else {
        operation.attributes[name] = parse_python_value(text);
      }
    }
  }
  return operation;
}

std::int64_t first_integer(const Operation& operation, const char* name) {
  const auto found = operation.attributes.find(name);
  return found == operation.attributes.end() || found->second.integers.empty() ? 0 : found->second.integers[0];
}

/// A few bytes can ask for thousands of results, so they are counted before any is made.
std::int64_t count_results(const Json& root, const std::vector<Operation>& nodes) {
  Ints counts;
  for (const Operation& node : nodes) {
    counts.push_back(std::clamp<std::int64_t>(first_integer(node, "num_outputs"), 1, kMaxResults));
  }
  const auto count_edges = [&](const Json& edges) {
    for (const Json& edge : as_list(edges)) {
      const std::int64_t node = as_whole(edge.at(0));
      if (node < 0 || node >= std::ssize(nodes) || nodes[node].type == "null") continue;
      counts[node] = std::max(counts[node], std::min(as_whole(edge.at(1)), kMaxResults - 1) + 1);
    }
  };
  for (const Json& node : as_list(root.at("nodes"))) {
    if (node.contains("inputs")) count_edges(node.at("inputs"));
  }
  count_edges(root.at("heads"));
  return std::accumulate(counts.begin(), counts.end(), std::int64_t{0});
}

/// Reads the main graph or a subgraph. They share the network's variables.
class SymbolReader {
 public:
  /// Without `parameters` it is a subgraph, whose variables are its arguments.
  SymbolReader(Network& network, const Parameters* parameters, std::int64_t version)
      : network_(network), parameters_(parameters), version_(version) {}

  Block read(const Json& graph) && {
    const auto& nodes = as_list(graph.at("nodes"));
    std::vector<Operation> parsed;
    for (const Json& node : nodes) parsed.push_back(parse_node(node));
    Network::check_variable_count(std::ssize(network_.variables) + count_results(graph, parsed));
    for (std::size_t i = 0; i < nodes.size(); ++i) add_node(nodes[i], std::move(parsed[i]));
    for (const Json& head : as_list(graph.at("heads"))) block_.results.push_back(resolve(head));
    return std::move(block_);
  }

 private:
  void add_node(const Json& node, Operation operation) {
    if (operation.type == "null") return nodes_.push_back({-1, add_source(operation)});
    for (const Json& edge : as_list(node.at("inputs"))) operation.operands.push_back({resolve(edge)});
    modernize(operation);
    const bool is_whole = !node.contains("subgraphs") && !is_one_of(operation.type, kLossLayers);
    if (is_whole) operation.source = one_line({{"node", node}, {"version", version_}});
    if (node.contains("subgraphs")) {
      for (const Json& graph : as_list(node.at("subgraphs")))
        operation.blocks.push_back(SymbolReader(network_, nullptr, version_).read(graph));
    }
    for (std::size_t i = 1; i < operation.operands.size() && i <= weight_count(operation.type); ++i) {
      Variable& variable = network_.variables[operation.operands[i][0]];
      if (variable.producer < 0) variable.is_parameter = true;
    }
    nodes_.push_back({static_cast<int>(block_.operations.size()), -1});
    block_.operations.push_back(std::move(operation));
    // These exist even if nothing reads them, so that the user can ask for them.
    result(nodes_.back().operation,
           std::max<std::int64_t>(first_integer(block_.operations.back(), "num_outputs"), 1) - 1);
  }

  int add_source(const Operation& node) {
    if (!parameters_) return block_.arguments.emplace_back(network_.add_variable({node.name, 0}));
    Variable variable{.name = node.name,
                      .dtype = dtype_of_code(std::max<std::int64_t>(first_integer(node, "__dtype__"), 0))};
    if (const auto hint = node.attributes.find("__shape__");
        hint != node.attributes.end() && !hint->second.integers.empty()) {
      variable.shape = hint->second.integers;
      std::replace(variable.shape->begin(), variable.shape->end(), 0, -1);
    }
    if (const auto found = parameters_->find(node.name); found != parameters_->end()) {
      variable.is_parameter = true;
      variable.data = found->second;
      variable.dtype = found->second.dtype();
      variable.shape = found->second.shape();
    }
    return network_.add_variable(std::move(variable));
  }

  /// Drops what only training reads, and undoes what older versions wrote differently.
  void modernize(Operation& operation) {
    if (is_one_of(operation.type, kLossLayers) && operation.operands.size() > 1) operation.operands.resize(1);
    if (is_one_of(operation.type, kBatchNorms) && operation.operands.size() == 3) {
      for (const char* suffix : {"_moving_mean", "_moving_var"})
        operation.operands.push_back({add_source({operation.name + suffix})});
    }
    if (version_ < 905 && is_one_of(operation.type, "argmax|argmin") && first_integer(operation, "axis") == -1) {
      operation.attributes.erase("axis");
    }
  }

  /// How many operands after the first are weights.
  static std::size_t weight_count(const std::string& type) {
    if (is_one_of(type, kBatchNorms)) return 4;
    if (is_one_of(type, "Convolution|Convolution_v1|Deconvolution|FullyConnected|LayerNorm|InstanceNorm|GroupNorm"))
      return 2;
    return is_one_of(type, "Embedding|LeakyReLU|RNN") ? 1 : 0;
  }

  /// MXNet numbers the results of an op that has several, hidden ones included, unless the op names them.
  static std::string result_name(const Operation& operation, std::size_t index) {
    if (operation.type == "RNN" && index > 0)
      return operation.name + (index == 1 ? "_state_output" : "_statecell_output");
    const auto kind = operation.attributes.find("ret_typ");
    const bool is_numbered = index > 0 || first_integer(operation, "num_outputs") > 1 ||
                             is_one_of(operation.type, "SliceChannel|split|_split_v2|sort|_contrib_box_nms") ||
                             (kind != operation.attributes.end() && is_one_of(kind->second.text, "value|both"));
    return is_numbered ? format("{}_output{}", operation.name, index) : operation.name + "_output";
  }

  int result(int producer, std::int64_t index) {
    Operation& operation = block_.operations[producer];
    if (index < 0 || index >= kMaxResults) refuse("node '{}' has no result {}", printable(operation.name), index);
    while (std::ssize(operation.results) <= index) {
      operation.results.push_back(network_.add_variable({result_name(operation, operation.results.size()), producer}));
    }
    return operation.results[index];
  }

  int resolve(const Json& edge) {
    const std::int64_t node = as_whole(edge.at(0));
    if (node < 0 || node >= std::ssize(nodes_)) refuse("an edge leads to node {}, which does not come before it", node);
    return nodes_[node].operation < 0 ? nodes_[node].variable : result(nodes_[node].operation, as_whole(edge.at(1)));
  }

  struct NodeEntry {
    int operation, variable;
  };
  Network& network_;
  const Parameters* parameters_;
  std::int64_t version_;
  Block block_;
  std::vector<NodeEntry> nodes_;
};

Network read_root(const Json& root, const Parameters& parameters) {
  const Json::json_pointer version("/attrs/mxnet_version/1");
  Network network;
  Block main = SymbolReader(network, &parameters, root.contains(version) ? as_whole(root.at(version)) : 800).read(root);
  network.operations = std::move(main.operations);
  for (const int variable : main.results) {
    const std::string& own = network.variables[variable].name;
    std::string name = own;
    const auto is_taken = [&](const auto& output) { return output.first == name; };
    for (int i = 1; std::ranges::any_of(network.outputs, is_taken); ++i) name = format("{}_{}", own, i);
    network.outputs.emplace_back(name, variable);
  }
  return network;
}

}  // namespace

Network read_symbol(std::string_view json, const Parameters& parameters) {
  return read_json_network(json, [&](const Json& root) { return read_root(root, parameters); });
}

}  // namespace kiln::mxnet
