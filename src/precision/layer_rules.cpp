#include "precision/layer_rules.hpp"

#include <fnmatch.h>

#include <algorithm>

#include "support/format.hpp"

namespace kiln {
namespace {

/// How closely `key` names a source node; 0 if not at all.
int closeness(const std::string& key, const SourceNode& source) {
  if (key == source.name) return 4;
  if (key == "*") return 1;
  if (fnmatch(key.c_str(), source.name.c_str(), FNM_NOESCAPE) == 0) return 3;
  return lowercase(key) == lowercase(source.op) ? 2 : 0;
}

void collect_sources(const Graph& graph, std::vector<SourceNode>& sources) {
  for (const Node* node : graph.nodes()) {
    sources.insert(sources.end(), node->sources.begin(), node->sources.end());
    for (const auto& subgraph : subgraphs_of(node->op)) collect_sources(*subgraph, sources);
  }
}

}  // namespace

std::optional<Precision> assigned_precision(const Node& node, const Config& config) {
  std::optional<Precision> chosen;
  int best = 1;
  for (const auto& [key, precision] : config.layer_precisions) {
    for (const SourceNode& source : node.sources) {
      const int score = closeness(key, source);
      if (score < best || (score == best && chosen && *chosen < precision)) continue;
      chosen = precision;
      best = score;
    }
  }
  return chosen;
}

bool is_quantized(Precision precision) { return precision == Precision::kInt8 || precision == Precision::kFp8; }

bool is_pinned_wide(const Node& node, const Config& config) {
  const std::optional<Precision> assigned = assigned_precision(node, config);
  return assigned && !is_quantized(*assigned);
}

std::optional<Precision> quantized_precision(const Config& config) {
  if (config.precision && is_quantized(*config.precision)) return config.precision;
  for (const auto& [key, precision] : config.layer_precisions) {
    if (is_quantized(precision)) return precision;
  }
  return std::nullopt;
}

std::string_view quantization_name(const Config& config) { return wants_fp8(config) ? "FP8" : "INT8"; }

void check_layer_precisions(const Graph& graph, const Config& config) {
  if (config.layer_precisions.empty()) return;
  for (const auto& [key, precision] : config.layer_precisions) {
    if (!is_quantized(precision) || precision == quantized_precision(config)) continue;
    refuse(
        "layer_precisions: '{}' asks for {}, but one build calibrates for either int8 or fp8. Use one of them, and "
        "fp16 for the other layers",
        printable(key), to_string(precision));
  }
  std::vector<SourceNode> sources;
  collect_sources(graph, sources);
  for (const auto& entry : config.layer_precisions) {
    const std::string& key = entry.first;
    if (std::any_of(sources.begin(), sources.end(), [&](const SourceNode& s) { return closeness(key, s) > 0; }))
      continue;
    std::vector<std::string> known;
    for (const SourceNode& source : sources) known.insert(known.end(), {source.name, source.op});
    refuse("layer_precisions: '{}' matches no node name or op type of the model.{}", printable(key),
           suggestion(key, known));
  }
}

std::string layer_name(const Node& node) {
  return node.sources.empty() || node.sources[0].name.empty() ? node.results[0].name : node.sources[0].name;
}

std::string listed(std::vector<std::string> names) {
  constexpr std::size_t kShown = 8;
  const std::size_t count = names.size();
  names.resize(std::min(count, kShown));
  return printable(join(names)) + (count > kShown ? format(" and {} more", count - kShown) : "");
}

}  // namespace kiln
