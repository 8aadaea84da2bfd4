#include "readers/tensorflow/model.hpp"

#include <algorithm>

#include "ir/limits.hpp"
#include "readers/tensorflow/flat_graph.hpp"
#include "support/format.hpp"

namespace kiln::tensorflow {
namespace {

std::string tag_set(std::vector<std::string> tags) {
  std::sort(tags.begin(), tags.end());
  return "{" + printable(join(tags)) + "}";
}

Message choose_meta_graph(const ModelFiles& files, const std::vector<std::string>& tags) {
  const Message file(files.graph.text());
  if (files.kind != ModelFiles::Kind::kSavedModel) {
    if (!tags.empty()) refuse("'tags' is for a SavedModel, and this is a single graph");
    return files.kind == ModelFiles::Kind::kMetaGraph ? file : Message();
  }
  const std::vector<Message> graphs = file.messages(2);
  if (graphs.empty()) refuse("the SavedModel holds no graph");
  if (tags.empty() && graphs.size() == 1) return graphs[0];
  const std::string wanted = tags.empty() ? "{serve}" : tag_set(tags);
  std::vector<std::string> sets;
  for (const Message& graph : graphs) {
    sets.push_back(tag_set(graph.message(1).strings(4)));
    if (sets.back() == wanted) return graph;
  }
  refuse("the SavedModel has no graph tagged {}; set 'tags' to one of: {}", wanted, join(sets));
}

std::vector<Signature::Entry> read_entries(const std::vector<Message>& map) {
  std::vector<Signature::Entry> entries;
  for (const Message& entry : map) {
    const Message info = entry.message(2);
    if (info.text(1).empty())
      refuse("'{}' is a sparse or ragged tensor, which is not supported", printable(entry.text(1)));
    entries.push_back(
        {entry.string(1), info.string(1), info.integer(2), info.has(3) ? read_shape(info.message(3)) : std::nullopt});
  }
  std::sort(entries.begin(), entries.end(), [](const auto& a, const auto& b) { return a.key < b.key; });
  return entries;
}

std::optional<Signature> choose_signature(const Message& meta_graph, const Config& config) {
  std::map<std::string, Message> signatures;
  for (const Message& entry : meta_graph.messages(5)) {
    if (!entry.text(1).starts_with("__saved_model_")) signatures[entry.string(1)] = entry.message(2);
  }
  auto chosen = signatures.find(config.signature.empty() ? "serving_default" : config.signature);
  if (chosen == signatures.end() && config.signature.empty()) {
    if (signatures.size() == 1) chosen = signatures.begin();
    if (signatures.empty() || (signatures.size() > 1 && !config.outputs.empty())) return {};
  }
  if (chosen == signatures.end()) {
    std::vector<std::string> names;
    for (const auto& entry : signatures) names.push_back(printable(entry.first));
    if (names.empty()) refuse("'signature' is set, but the model has no signatures");
    refuse("the model has no signature '{}'; set 'signature' to one of: {}",
           config.signature.empty() ? "serving_default" : config.signature, join(names));
  }
  return Signature{read_entries(chosen->second.messages(1)), read_entries(chosen->second.messages(2))};
}

/// What `Variable.name` or Keras's `Variable.path` gave, as near as the file tells.
std::string authors_name(const NodeDef& variable) {
  std::string_view name = variable.text("debug_name");
  if (name.ends_with('/')) name.remove_suffix(1);
  return std::string(name.empty() ? variable.name : name);
}

}  // namespace

Model::Model(ModelFiles files, const ReadContext& context)
    : context_(context),
      files_(std::move(files)),
      meta_graph_(choose_meta_graph(files_, context.config.tags)),
      graph_(files_.kind == ModelFiles::Kind::kGraphDef ? Message(files_.graph.text()) : meta_graph_.message(2)),
      signature_(choose_signature(meta_graph_, context.config)) {
  for (const Message& op : meta_graph_.message(1).message(2).messages(1)) graph_.op_defs[op.text(1)] = op;
}

// Checkpoint keys need not resemble node names, so this follows what the model's own restore op would do.
void Model::map_variables() {
  const std::string_view restore_op = meta_graph_.message(3).text(3);
  if (restore_op.empty()) return;
  FlatGraph graph(graph_, graph_.body);
  std::map<int, std::vector<std::string_view>> keys_of;
  std::map<std::string, int> uses;
  for (const int id : graph.needed({graph.at(restore_op)}, FlatGraph::Follow::kDataAndControl)) {
    const FlatNode& assign = graph.node(id);
    if ((assign.op != "Assign" && assign.op != "AssignVariableOp") || assign.inputs.size() != 2) continue;
    const Edge value = graph.source(assign.inputs[1], true);
    const FlatNode& restore = graph.node(value.node);
    if (restore.op != "RestoreV2" || restore.inputs.size() != 3) continue;
    const auto [keys, is_new] = keys_of.try_emplace(value.node);
    if (is_new) {
      keys->second = graph.node(graph.source(restore.inputs[1], true).node).def->attribute("value").message(8).texts(8);
    }
    if (value.output >= std::ssize(keys->second)) continue;
    const NodeDef* variable = graph.node(graph.source(assign.inputs[0], true).node).def;
    saved_[variable] = {std::string(keys->second[value.output]), authors_name(*variable)};
    ++uses[saved_[variable].name];
  }
  for (auto& [variable, saved] : saved_) {
    if (uses[saved.name] > 1) saved.name = variable->name;
  }
}

Tensor Model::constant(const NodeDef& node) {
  if (!constants_.contains(&node)) {
    constants_.emplace(&node, read_tensor(node.attribute("value").message(8), files_.graph, repeated_bytes_));
  }
  return constants_.at(&node);
}

void Model::count_built_node() {
  if (++built_nodes_ > kMaxNodes) refuse("the model expands to more than {} nodes", kMaxNodes);
}

void Model::leave_out_assertion(const std::string& node, std::string_view why) {
  if (!left_out_.insert(node).second) return;
  context_.reporter.warn(format("the engine leaves out the assertion in '{}': {}", printable(node), why));
}

std::pair<std::string, Tensor> Model::variable(const NodeDef& node) {
  if (files_.variables.empty()) {
    refuse(
        "the variable has no value here. Name the SavedModel's folder or the checkpoint, with its .index and .data "
        "files, or freeze the graph");
  }
  if (!bundle_) {
    map_variables();
    bundle_.emplace(files_.variables);
  }
  const auto found = saved_.find(&node);
  if (found == saved_.end() && !saved_.empty()) refuse("the checkpoint does not restore this variable");
  const Saved saved = found != saved_.end() ? found->second : Saved{std::string(node.name), std::string(node.name)};
  const Tensor value = bundle_->read(saved.key);
  const Ints declared = read_shape(node.attribute("shape").message(7)).value_or(Ints{});
  const auto fits = [](std::int64_t size, std::int64_t actual) { return size < 0 || size == actual; };
  const bool same_shape =
      std::equal(declared.begin(), declared.end(), value.shape().begin(), value.shape().end(), fits);
  if (value.dtype() != node.dtype("dtype") || (!declared.empty() && !same_shape)) {
    refuse("the graph wants {}{}, but the checkpoint holds {}{}", to_string(node.dtype("dtype")), to_string(declared),
           to_string(value.dtype()), to_string(value.shape()));
  }
  return {saved.name, value};
}

}  // namespace kiln::tensorflow
