#include "readers/tensorflow/locate.hpp"

#include <algorithm>
#include <cctype>

#include "readers/protobuf.hpp"
#include "readers/tensorflow/bundle.hpp"
#include "support/folders.hpp"
#include "support/format.hpp"

namespace kiln::tensorflow {
namespace {

using Kind = ModelFiles::Kind;

bool starts_as_graph(std::string_view bytes) {
  const auto graph = leading_fields(bytes, 1);
  if (graph.empty() || graph[0].number != 1) return false;
  const auto node = leading_fields(graph[0].payload, 2);
  const auto is_name = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_' || c == '>'; };
  return node.size() == 2 && node[0].number == 1 && node[0].delimited && node[1].number == 2 &&
         !node[1].payload.empty() && std::all_of(node[1].payload.begin(), node[1].payload.end(), is_name);
}

bool starts_as_meta_graph(std::string_view bytes) {
  for (const FieldHead& field : leading_fields(bytes, 2)) {
    if (field.number == 2) return starts_as_graph(field.payload);
  }
  return false;
}

std::optional<Kind> kind_of_file(std::string_view bytes) {
  if (starts_as_graph(bytes)) return Kind::kGraphDef;
  if (starts_as_meta_graph(bytes)) return Kind::kMetaGraph;
  for (const FieldHead& field : leading_fields(bytes, 2)) {
    if (field.number == 2 && starts_as_meta_graph(field.payload)) return Kind::kSavedModel;
  }
  return {};
}

/// The paths, less `suffix`, of a folder's files that end with it.
std::vector<std::string> stems_in(const std::string& folder, std::string_view suffix) {
  std::vector<std::string> stems;
  for (const std::string& name : list_folder(folder)) {
    if (name.ends_with(suffix)) stems.push_back(folder + "/" + name.substr(0, name.size() - suffix.size()));
  }
  return stems;
}

/// `folder`, or as TensorFlow Serving lays models out, its subfolder with the highest number.
std::optional<std::string> saved_model_in(const std::string& folder) {
  if (is_file(folder + "/saved_model.pb")) return folder;
  std::optional<std::string> newest;
  std::int64_t highest = -1;
  for (const std::string& name : list_folder(folder)) {
    const std::int64_t version = version_number(name).value_or(-1);
    if (version <= highest || !is_file(folder + "/" + name + "/saved_model.pb")) continue;
    highest = version;
    newest = folder + "/" + name;
  }
  return newest;
}

/// The prefix that the folder's "checkpoint" file calls the latest, or else its only one; empty if there is none.
std::string latest_checkpoint(const std::string& folder) {
  const std::vector<std::string> prefixes = stems_in(folder, ".index");
  if (prefixes.size() < 2) return prefixes.empty() ? "" : prefixes[0];
  if (is_file(folder + "/checkpoint")) {
    const Bytes state = Bytes::read(folder + "/checkpoint");
    // The first entry is the latest. Its folder is the one of the training run, so only the last part counts.
    std::string_view path = state.text().substr(state.text().find('"') + 1);
    path = path.substr(0, path.find('"'));
    std::string prefix = format("{}/{}", folder, path.substr(path.find_last_of("/\\") + 1));
    if (is_file(prefix + ".index")) return prefix;
  }
  refuse("'{}' holds several checkpoints; name one of them: {}", folder, join(prefixes));
}

ModelFiles checkpoint_at(const std::string& prefix) {
  const auto graphs = is_file(prefix + ".meta") ? std::vector{prefix} : stems_in(parent_folder(prefix), ".meta");
  if (graphs.size() != 1) {
    refuse(
        "the TensorFlow checkpoint '{}' holds weights, but there is no .meta file of that name with the graph. "
        "Restore it in TensorFlow and export a SavedModel",
        prefix);
  }
  return {Kind::kMetaGraph, Bytes::read(graphs[0] + ".meta"), is_file(prefix + ".index") ? prefix : ""};
}

std::string saved_variables(const std::string& folder) {
  return is_file(folder + "/variables/variables.index") ? folder + "/variables/variables" : "";
}

/// The checkpoint prefix that a path is, or that one of its index and data files has.
std::optional<std::string> checkpoint_prefix(const ModelSource& source) {
  const std::string& path = source.path;
  if (path.empty()) return {};
  if (is_file(path + ".meta") || is_file(path + ".index")) return path;
  if (path.ends_with(".index") && Bundle::is_index(source.bytes.text())) return path.substr(0, path.size() - 6);
  const std::size_t shard = path.rfind(".data-");
  if (shard != std::string::npos && is_file(path.substr(0, shard) + ".index")) return path.substr(0, shard);
  return {};
}

}  // namespace

bool is_tensorflow_model(const ModelSource& source) {
  if (is_folder(source.path)) {
    return saved_model_in(source.path) || !stems_in(source.path, ".meta").empty() ||
           (is_file(source.path + "/checkpoint") && !stems_in(source.path, ".index").empty());
  }
  // An ordinary model file may have an unrelated ".meta" beside it.
  const bool stray = source.bytes.size() > 0 && !Bundle::is_index(source.bytes.text()) &&
                     source.path.find(".data-") == std::string::npos;
  return kind_of_file(source.bytes.text()) || (!stray && checkpoint_prefix(source));
}

ModelFiles locate(const ModelSource& source, const Reporter& reporter) {
  const std::string& path = source.path;
  if (is_folder(path)) {
    if (const auto folder = saved_model_in(path)) {
      if (*folder != path) reporter.info(format("reading the newest version, '{}'", *folder));
      const Bytes graph = Bytes::read(*folder + "/saved_model.pb");
      if (kind_of_file(graph.text()) == Kind::kGraphDef) return {Kind::kGraphDef, graph, ""};
      return {Kind::kSavedModel, graph, saved_variables(*folder)};
    }
    const std::string prefix = latest_checkpoint(path);
    return checkpoint_at(prefix.empty() ? stems_in(path, ".meta").at(0) : prefix);
  }
  const std::optional<Kind> kind = kind_of_file(source.bytes.text());
  if (!kind) return checkpoint_at(checkpoint_prefix(source).value());
  if (path.empty() || kind == Kind::kGraphDef) return {*kind, source.bytes, ""};
  if (kind == Kind::kSavedModel) return {*kind, source.bytes, saved_variables(parent_folder(path))};
  const std::string stem = path.substr(0, path.rfind('.'));
  return {*kind, source.bytes, is_file(stem + ".index") ? stem : latest_checkpoint(parent_folder(path))};
}

}  // namespace kiln::tensorflow
