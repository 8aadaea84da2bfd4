#include "readers/onnx/onnx.hpp"

#include <algorithm>

#include "readers/onnx/custom.hpp"
#include "readers/onnx/ops/packed.hpp"
#include "readers/onnx/ops/rules.hpp"
#include "readers/onnx/scope.hpp"
#include "support/format.hpp"

namespace kiln {
namespace onnx {
namespace {

bool listed(const Names& names, std::string_view name) {
  return std::find(names.begin(), names.end(), name) != names.end();
}

/// What would run an op that we do not read.
std::string remedy_for(const NodeDef& node) {
  if (node.op == "ai.onnx.ml.ZipMap" && !node.inputs.empty()) {
    return format("ZipMap only makes maps of the tensor '{}', so name that in `outputs`.", printable(node.inputs[0]));
  }
  // Only numeric tensors pass to and from the fallback.
  for (const std::string_view word : {"String", "Regex", "Tokenizer", "CastMap", "CategoryMapper", "DictVectorizer"}) {
    if (node.op.find(word) != std::string::npos)
      return format("An engine holds no strings or maps{}.", kProviderRemedy);
  }
  if (listed({"", "ai.onnx.ml", "com.microsoft"}, node.domain)) {
    return "In Python, fallback=\"onnxruntime\" leaves ONNX's and Microsoft's ops to ONNX Runtime.";
  }
  return "An op of another domain can be supplied in `custom_ops` or `plugins`.";
}

/// Finds the unknown ops, and the size that inlining would reach, before any of that work is done.
class Survey {
 public:
  explicit Survey(const Import& import) : model_(import.model), context_(import.context) {}

  void check(const std::vector<const NodeDef*>& nodes) {
    count(nodes, 0);
    unsupported_.refuse_if_any("ONNX", join(std::vector(remedies_.begin(), remedies_.end()), " "));
  }

 private:
  std::int64_t count(const std::vector<const NodeDef*>& nodes, int depth) {
    if (depth > kMaxNesting) refuse("subgraphs and functions nest more than {} deep", kMaxNesting);
    std::int64_t total = 0;
    for (const NodeDef* node : nodes) {
      ++total;
      if (const FunctionDef* function = model_.function_for(*node)) {
        total += count_function(*function, *node, depth);
      } else if (find_rule(node->op) == nullptr && !is_custom(context_, *node)) {
        unsupported_.add(node->op, std::string(node->name));
        remedies_.insert(remedy_for(*node));
      }
      for (const Attribute& each : node->attributes) {
        // A loop's body is read again when a carried size turns out to change.
        const int readings = node->op == "If" ? 1 : 2;
        if (each.graph) total += readings * count(schedule(*each.graph, each.graph->outputs), depth + 1);
      }
      if (total > kMaxNodes) refuse("the model expands to more than {} nodes", kMaxNodes);
    }
    return total;
  }

  std::int64_t count_function(const FunctionDef& function, const NodeDef& caller, int depth) {
    const auto [size, is_new] = sizes_.emplace(&function, -1);
    if (is_new) size->second = count(schedule(function.body, function.body.outputs), depth + 1);
    if (size->second < 0) refuse("the function '{}' calls itself", printable(caller.op));
    return size->second;
  }

  const Model& model_;
  const ReadContext& context_;
  UnsupportedOps unsupported_;
  std::set<std::string> remedies_;
  std::map<const FunctionDef*, std::int64_t> sizes_;
};

/// Reads the part of the main graph that lies between the inputs and outputs that the user chose.
class MainGraph {
 public:
  MainGraph(const Model& model, const ModelSource& source, ReadContext& context)
      : graph_(model.graph), context_(context), import_{model, context, TensorReader(source)} {
    import_.weight_codes = names_of_weight_codes(graph_);
    // Old exporters list every weight as an input too.
    for (const std::string_view name : graph_.inputs) {
      if (!graph_.initializers.contains(name)) model_inputs_.push_back(name);
    }
    for (const Input& input : context.config.inputs) add_fed(input.name);
    for (const auto& [name, value] : context.config.constants) add_fed(name);
    for (const auto& [name, value] : context.config.param_arrays) {
      if (!graph_.initializers.contains(name)) refuse("`params` names '{}', which is no initializer", printable(name));
    }
  }

  void read() {
    const Names outputs = chosen_outputs();
    const std::vector<const NodeDef*> nodes = schedule(graph_, outputs, fed_);
    Survey(import_).check(nodes);

    const std::vector<DeclaredInput> declared = declare(nodes, outputs);
    const std::vector<Value> values = context_.declare_inputs(declared);
    Scope scope(import_, context_.builder);
    for (std::size_t i = 0; i < declared.size(); ++i) {
      scope.bind(declared[i].name, values[i]);
      for (int axis = 1; declared[i].name.starts_with("past_key_values.") && axis < values[i].rank(); ++axis) {
        if (!values[i].dim(axis).is_constant()) import_.cache_lengths.push_back(values[i].dim(axis));
      }
    }
    const Items results = scope.run(nodes, outputs);
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      const Item& item = results[i];
      const std::string name(outputs[i]);
      if (!item.tensor) {
        refuse("output '{}' is {}, and only numeric tensors are supported; name others with `outputs`{}",
               printable(name), item.is_sequence() ? "a sequence" : "empty or text", kProviderRemedy);
      }
      context_.builder.output(name, item.tensor);
      if (!is_static(item.absent_axes)) context_.absent_axes[name] = item.absent_axes;
    }
  }

 private:
  bool exists(std::string_view name) const {
    const auto produces = [&](const NodeDef& node) { return listed(node.outputs, name); };
    return listed(graph_.inputs, name) || graph_.initializers.contains(name) ||
           std::any_of(graph_.nodes.begin(), graph_.nodes.end(), produces);
  }

  void add_fed(std::string_view name) {
    if (!name.empty() && !listed(fed_, name) && exists(name)) fed_.push_back(name);
  }

  Names chosen_outputs() const {
    const std::vector<std::string>& chosen = context_.config.outputs;
    for (const std::string& name : chosen) {
      if (!name.empty() && exists(name)) continue;
      std::vector<std::string> all;
      for (const NodeDef& node : graph_.nodes) all.insert(all.end(), node.outputs.begin(), node.outputs.end());
      refuse("`outputs` names '{}', but the model has no such tensor.{}", printable(name), suggestion(name, all));
    }
    Names outputs;
    std::set<std::string_view> seen;
    for (const std::string_view name : chosen.empty() ? graph_.outputs : Names(chosen.begin(), chosen.end())) {
      if (seen.insert(name).second) outputs.push_back(name);
    }
    if (outputs.empty()) refuse("the model has no outputs; name some with `outputs`");
    return outputs;
  }

  std::vector<DeclaredInput> declare(const std::vector<const NodeDef*>& nodes, const Names& outputs) {
    std::set<std::string_view> needed(outputs.begin(), outputs.end());
    for (const NodeDef* node : nodes) {
      needed.insert(node->inputs.begin(), node->inputs.end());
      needed.insert(node->captures.begin(), node->captures.end());
    }
    Names cuts = fed_;
    std::erase_if(cuts, [&](std::string_view name) { return listed(model_inputs_, name); });
    // A whole model keeps even the inputs that it ignores, because its callers feed them.
    const bool whole = cuts.empty() && context_.config.outputs.empty();
    std::vector<DeclaredInput> declared;
    for (const std::string_view name : model_inputs_) {
      if (whole || needed.contains(name) || listed(fed_, name)) declared.push_back(declared_type(name));
    }
    for (const std::string_view name : cuts) declared.push_back(cut_type(name));
    return declared;
  }

  DeclaredInput declared_type(std::string_view name) const {
    const auto type = graph_.types.find(name);
    if (type == graph_.types.end()) refuse("input '{}' has no type", printable(name));
    return with_context([&] { return format("input '{}'", printable(name)); },
                        [&] { return parse_type(name, type->second); });
  }

  /// Reads the nodes before `name` on the side, to learn its type.
  DeclaredInput inferred_type(std::string_view name) {
    const std::vector<const NodeDef*> nodes = schedule(graph_, {name});
    Survey(import_).check(nodes);
    Builder side = context_.builder.nested();
    Scope scope(import_, side);
    for (const std::string_view input : model_inputs_) {
      const DeclaredInput declared = declared_type(input);
      if (!declared.shape) continue;
      TensorType type{declared.dtype, {}};
      for (const auto& axis : *declared.shape)
        type.shape.push_back(axis.size < 0 ? side.fresh_symbol("n", 1) : axis.size);
      scope.bind(input, side.input(declared.name, type));
    }
    const Value value = scope.run(nodes, {name})[0].tensor;
    if (!value) refuse("it is not a tensor");
    DeclaredInput declared{std::string(name), value.dtype(), std::vector<DeclaredInput::Axis>()};
    for (const Dim& size : value.shape()) declared.shape->push_back({size.is_constant() ? size.value() : -1});
    return declared;
  }

  DeclaredInput cut_type(std::string_view name) {
    const std::vector<Input>& inputs = context_.config.inputs;
    const auto input = std::find_if(inputs.begin(), inputs.end(), [&](const Input& each) { return each.name == name; });
    DeclaredInput declared{std::string(name), DType::kFloat32, std::nullopt};
    try {
      declared = graph_.types.contains(name) ? declared_type(name) : inferred_type(name);
    } catch (const ValueError& error) {
      // The nodes that are cut away need not be readable; the user's own description then stands.
      context_.reporter.debug(format("the type of '{}' is taken from the settings: {}", printable(name), error.what()));
      declared.dtype = input == inputs.end() ? context_.config.constants.at(declared.name).dtype()
                                             : input->dtype.value_or(DType::kFloat32);
    }
    if (input == inputs.end() || input->shape || input->max) declared.shape.reset();
    return declared;
  }

  const GraphDef& graph_;
  ReadContext& context_;
  Import import_;
  Names model_inputs_;
  Names fed_;  ///< The tensors that the settings name.
};

void read_model(const ModelSource& source, ReadContext& context) {
  const Model model = parse_model(source.bytes.text());
  if (const auto opset = model.opsets.find(""); opset != model.opsets.end() && opset->second > kNewestOpset) {
    context.reporter.warn(
        format("the model uses ONNX opset {}; its ops are read as opset {} defines them", opset->second, kNewestOpset));
  }
  constexpr int kModelMetadata = 14;
  for (const Message& entry : Message(source.bytes.text()).messages(kModelMetadata)) {
    context.metadata[entry.string(1)] = entry.string(2);
  }
  MainGraph(model, source, context).read();
}

}  // namespace
}  // namespace onnx

Reader onnx_reader() {
  return {"ONNX", [](const ModelSource& source) { return onnx::looks_like_model(source.bytes.text()); },
          onnx::read_model, onnx::rule_names};
}

}  // namespace kiln
