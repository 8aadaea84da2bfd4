#include "plugins/onnxruntime/claims.hpp"

#include <algorithm>
#include <limits>
#include <map>
#include <set>

#include "kiln/info.hpp"
#include "kiln/survey.hpp"
#include "plugins/onnxruntime/values.hpp"
#include "support/format.hpp"
#include "support/pattern.hpp"

namespace kiln::ort {
namespace {

using Members = std::vector<std::size_t>;

/// A tensor that is not a constant, with the nodes at its ends.
struct Edge {
  Ort::ConstValueInfo value;
  std::optional<std::size_t> producer;
  Members readers;
  bool can_leave = false;  ///< Whether an engine can give it.
  bool can_enter = false;  ///< Whether an engine can take it, which also needs its rank.
};

struct Candidate {
  Ort::ConstNode node;
  std::string name;
  std::vector<const Edge*> inputs, outputs;
  bool is_claimed = true;
  /// The model runs in stages: an engine in each even one, and ONNX Runtime's nodes in each odd one.
  int stage = 0;
};

bool is_four_bit(ONNXTensorElementDataType type) {
  return type == ONNX_TENSOR_ELEMENT_DATA_TYPE_INT4 || type == ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT4;
}

bool is_initializer(Ort::ConstValueInfo value) { return value.IsConstantInitializer() || value.IsOptionalGraphInput(); }

class Claimer {
 public:
  Claimer(Ort::ConstGraph graph, const std::vector<std::string>& model_inputs, const Options& options)
      : opsets_(graph.GetOperatorSets()), model_inputs_(model_inputs), options_(options) {
    for (const auto& [model_format, op] : supported_ops()) {
      if (model_format == "ONNX") known_ops_.insert(op);
    }
    for (const Ort::ConstNode& node : graph.GetNodes()) add_node(node);
  }

  /// Leaving a node changes the others' boundaries, so this repeats until every set holds.
  std::vector<Subgraph> run() {
    std::set<Members> readable;
    for (;;) {
      const std::map<int, Members> sets = sets_by_stage();
      if (leave_bad_boundaries()) continue;
      const auto holds = [&](const auto& entry) {
        return readable.contains(entry.second) || (can_be_read(entry.second) && readable.insert(entry.second).second);
      };
      if (!std::ranges::all_of(sets, holds) || leave_small_sets(sets)) continue;
      std::vector<Subgraph> parts;
      for (const auto& [stage, members] : sets) parts.push_back(subgraph_of(members));
      return parts;
    }
  }

 private:
  Edge& edge_of(Ort::ConstValueInfo value) {
    const auto [entry, is_new] = edges_.try_emplace(value.GetName(), Edge{value});
    if (is_new) {
      const ValueType type = type_of(value, options_.host_knows_ranks);
      const auto is_described = [&](const Input& input) { return input.name == entry->first; };
      entry->second.can_leave = type.is_tensor && dtype_of(type.element);
      entry->second.can_enter =
          entry->second.can_leave && (type.shape || std::ranges::any_of(options_.config.inputs, is_described));
    }
    return entry->second;
  }

  void add_node(Ort::ConstNode node) {
    Candidate candidate{node, name_of(node)};
    for (const Ort::ConstValueInfo& value : values_read_by(node)) {
      if (value.IsConstantInitializer()) continue;
      Edge& edge = edge_of(value);
      edge.readers.push_back(nodes_.size());
      candidate.inputs.push_back(&edge);
    }
    for (const Ort::ConstValueInfo& value : results_of(node)) {
      Edge& edge = edge_of(value);
      edge.producer = nodes_.size();
      candidate.outputs.push_back(&edge);
    }
    if (!node.GetEpName().empty()) {
      candidate.is_claimed = false;
    } else if (names_node(options_.config.exclude, candidate.name, node.GetOperatorType())) {
      leave(candidate, "`exclude` names it");
    } else if (const std::string problem = unsupported_part_of(node); !problem.empty()) {
      leave(candidate, problem);
    }
    nodes_.push_back(std::move(candidate));
  }

  /// What can be told without reading the node; empty if nothing is amiss.
  std::string unsupported_part_of(Ort::ConstNode node) const {
    const std::string domain = node.GetDomain(), type = node.GetOperatorType();
    const std::string op = domain.empty() || domain == "ai.onnx" ? type : format("{}.{}", domain, type);
    if (!known_ops_.contains(op)) return format("the op {} is not supported", op);
    for (const auto& values : {values_read_by(node), results_of(node)}) {
      for (const Ort::ConstValueInfo& value : values) {
        if (is_initializer(value) && replaces_initializer(options_, value.GetName())) {
          return format("the session's options replace '{}'", value.GetName());
        }
        const ONNXTensorElementDataType element = type_of(value, options_.host_knows_ranks).element;
        if (dtype_of(element) || is_four_bit(element)) continue;
        return format("the type of '{}' is not supported", value.GetName());
      }
    }
    for (const auto& [name, body] : node.GetSubgraphs()) {
      for (const Ort::ConstNode& inner : body.GetNodes()) {
        if (std::string problem = unsupported_part_of(inner); !problem.empty()) return problem;
      }
    }
    return {};
  }

  void leave(Candidate& candidate, std::string_view reason) const {
    if (!std::exchange(candidate.is_claimed, false)) return;
    options_.config.log(LogLevel::kInfo, printable(format("node '{}' ({}) is left to ONNX Runtime: {}", candidate.name,
                                                          candidate.node.GetOperatorType(), reason)));
  }

  void leave_reader(Candidate& candidate, const Edge& edge) const {
    leave(candidate, format("'{}' is not a tensor of known rank", edge.value.GetName()));
  }

  std::map<int, Members> sets_by_stage() {
    for (Candidate& candidate : nodes_) {
      candidate.stage = 0;
      for (const Edge* edge : candidate.inputs) {
        const Candidate* producer = edge->producer ? &nodes_[*edge->producer] : nullptr;
        if (producer) candidate.stage = std::max(candidate.stage, producer->stage);
        if (!edge->can_enter && !(producer && producer->is_claimed)) leave_reader(candidate, *edge);
      }
      if (candidate.is_claimed != (candidate.stage % 2 == 0)) ++candidate.stage;
    }
    // Each node then moves as late as it can, so that the arithmetic on weights and shapes joins the nodes it serves.
    std::map<int, Members> sets;
    for (std::size_t i = nodes_.size(); i-- > 0;) {
      Candidate& candidate = nodes_[i];
      if (!candidate.is_claimed) continue;
      int latest = std::numeric_limits<int>::max();
      for (const Edge* edge : candidate.outputs) {
        for (const std::size_t reader : edge->readers) latest = std::min(latest, nodes_[reader].stage / 2 * 2);
      }
      if (latest != std::numeric_limits<int>::max()) candidate.stage = latest;
      sets[candidate.stage].push_back(i);
    }
    for (auto& [stage, members] : sets) std::ranges::reverse(members);
    return sets;
  }

  bool leaves_its_stage(const Edge& edge) const {
    const auto is_elsewhere = [&](std::size_t reader) { return nodes_[reader].stage != nodes_[*edge.producer].stage; };
    return edge.value.IsGraphOutput() || std::ranges::any_of(edge.readers, is_elsewhere);
  }

  bool comes_from_outside(const Edge& edge, const Candidate& reader) const {
    return !edge.producer || nodes_[*edge.producer].stage != reader.stage;
  }

  bool leave_bad_boundaries() {
    const auto claimed = std::ranges::count_if(nodes_, &Candidate::is_claimed);
    for (Candidate& candidate : nodes_) {
      for (const Edge* edge : candidate.inputs) {
        if (!edge->can_enter && comes_from_outside(*edge, candidate)) leave_reader(candidate, *edge);
      }
      for (const Edge* edge : candidate.outputs) {
        if (!edge->can_leave && leaves_its_stage(*edge)) leave(candidate, "an engine cannot give its result");
      }
    }
    return std::ranges::count_if(nodes_, &Candidate::is_claimed) < claimed;
  }

  bool leave_small_sets(const std::map<int, Members>& sets) {
    bool any = false;
    for (const auto& [stage, members] : sets) {
      if (members.size() == nodes_.size() || std::ssize(members) >= options_.config.min_segment_size) continue;
      for (const std::size_t i : members) leave(nodes_[i], "its segment is smaller than `min_segment_size`");
      any = true;
    }
    return any;
  }

  Subgraph subgraph_of(const Members& members) const {
    Subgraph part;
    std::set<const Edge*> taken;
    for (const std::size_t i : members) {
      part.nodes.push_back(nodes_[i].node);
      for (const Edge* edge : nodes_[i].inputs) {
        if (comes_from_outside(*edge, nodes_[i]) && taken.insert(edge).second) part.inputs.push_back(edge->value);
      }
      for (const Edge* edge : nodes_[i].outputs) {
        if (leaves_its_stage(*edge)) part.outputs.push_back(edge->value);
      }
    }
    return part;
  }

  /// If not, leaves the node that the reader refused.
  bool can_be_read(const Members& members) {
    const Subgraph part = subgraph_of(members);
    if (part.outputs.empty()) {
      for (const std::size_t i : members) leave(nodes_[i], "no output needs it");
      return false;
    }
    SubgraphModel model = model_of(part, opsets_, model_inputs_, options_);
    model.config.log = [](LogLevel, std::string_view) {};  // The build will say it.
    const ModelSurvey found = survey(model.bytes(), model.config);
    if (found.problem.empty()) return true;
    const auto refused = std::ranges::find(members, found.node, [&](std::size_t i) { return nodes_[i].name; });
    const Config& asked = model.config;
    if (refused != members.end()) {
      leave(nodes_[*refused], found.problem);
    } else if (asked.max_batch_size || !asked.inputs.empty() || !asked.dims.empty()) {
      refuse("{}", found.problem);
    } else {
      for (const std::size_t i : members) leave(nodes_[i], found.problem);
    }
    return false;
  }

  const std::vector<Ort::OperatorSet> opsets_;
  const std::vector<std::string>& model_inputs_;
  const Options& options_;
  std::set<std::string> known_ops_;
  std::map<std::string, Edge> edges_;
  std::vector<Candidate> nodes_;
};

}  // namespace

std::vector<Subgraph> claim_nodes(Ort::ConstGraph graph, const std::vector<std::string>& model_inputs,
                                  const Options& options) {
  return Claimer(graph, model_inputs, options).run();
}

}  // namespace kiln::ort
