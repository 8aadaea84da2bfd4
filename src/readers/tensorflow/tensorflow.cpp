// Decides a model's inputs and outputs, and builds what lies between them.
#include "readers/tensorflow/tensorflow.hpp"

#include <algorithm>
#include <set>

#include "readers/tensorflow/assertions.hpp"
#include "readers/tensorflow/converter.hpp"
#include "readers/tensorflow/guess.hpp"
#include "readers/tensorflow/prune.hpp"

namespace kiln::tensorflow {
namespace {

struct NamedEdge {
  std::string name;
  Edge edge;
};

class Reading {
 public:
  Reading(const ModelSource& source, ReadContext& context)
      : context_(context),
        config_(context.config),
        model_(locate(source, context.reporter), context),
        signature_(model_.signature().value_or(Signature{})),
        graph_(model_.graph(), model_.graph().body) {}

  void run() {
    // Inlines the calls, so that the user can name the tensors inside them.
    std::vector<NamedEdge> outputs;
    for (const auto& entry : signature_.outputs) outputs.push_back({entry.key, graph_.at(entry.tensor)});
    if (outputs.empty()) {
      for (const Edge edge : guess_outputs(graph_, config_.outputs.empty()))
        outputs.push_back({graph_.name_of(edge), edge});
    }
    graph_.needed(edges_of(outputs));
    if (!config_.outputs.empty()) outputs.clear();
    for (const std::string& name : config_.outputs) outputs.push_back(find(name, signature_.outputs));

    const std::vector<NamedEdge> named = users_inputs();
    for (const auto& entry : signature_.inputs) graph_.cut(graph_.at(entry.tensor));
    for (const NamedEdge& input : named) graph_.cut(input.edge);
    std::map<Edge, Tensor> pinned;
    for (const auto& [name, value] : config_.constants) {
      const NamedEdge input = find(name, signature_.inputs);
      pinned[input.edge] = value.cast(declare(input).dtype);
    }
    const auto [order, run] = prune(model_, graph_, edges_of(outputs), pinned, context_.builder);

    const std::vector<NamedEdge> inputs = all_inputs(named, outputs, order);
    std::vector<DeclaredInput> declared;
    for (const NamedEdge& input : inputs) {
      declared.push_back(declare(input));
      const auto& shape = declared.back().shape;
      if (shape && shape->size() == 4) declared.back().format = guess_image_format(graph_, order);
    }
    context_.inputs_by_name_only = !signature_.inputs.empty();
    const std::vector<Value> values = context_.declare_inputs(declared);

    Converter converter(model_, graph_, context_.builder);
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      graph_.cut(inputs[i].edge);
      converter.feed(inputs[i].edge, values[i]);
    }
    std::vector<Value> results;
    for (const NamedEdge& output : outputs) results.push_back(converter.value(output.edge));
    if (!results.empty()) {
      Value& checked = results[first_plain_output(outputs)];
      checked = after_assertions(converter, context_.builder, run, checked);
    }
    for (std::size_t i = 0; i < outputs.size(); ++i) context_.builder.output(outputs[i].name, results[i]);
  }

 private:
  static std::vector<Edge> edges_of(const std::vector<NamedEdge>& tensors) {
    std::vector<Edge> edges;
    for (const NamedEdge& tensor : tensors) edges.push_back(tensor.edge);
    return edges;
  }

  /// A copy of a state would keep it from growing in place.
  std::size_t first_plain_output(const std::vector<NamedEdge>& outputs) const {
    const auto is_plain = [&](const NamedEdge& output) {
      return std::ranges::none_of(config_.state,
                                  [&](const auto& pair) { return names_tensor(pair.second, output.name); });
    };
    return (std::ranges::find_if(outputs, is_plain) - outputs.begin()) % outputs.size();
  }

  /// A signature's key, or else a tensor's name.
  NamedEdge find(const std::string& name, const std::vector<Signature::Entry>& entries) const {
    std::vector<std::string> keys;
    for (const auto& entry : entries) {
      if (entry.key == name) return {name, graph_.at(entry.tensor)};
      keys.push_back(entry.key);
    }
    if (!keys.empty() && !graph_.find(name)) {
      refuse("the model has no tensor '{}'; its signature has: {}", printable(name), printable(join(keys)));
    }
    const Edge edge = graph_.at(name);
    return {graph_.name_of(edge), edge};
  }

  /// The tensors that `inputs` and `constants` name.
  std::vector<NamedEdge> users_inputs() const {
    std::vector<NamedEdge> named;
    const auto add = [&](const std::string& name) {
      named.push_back(find(name, signature_.inputs));
      // The settings are matched to inputs by name, so one that is spelled with its callers' names stays so.
      if (named.back().name != name + ":0") named.back().name = name;
    };
    for (const Input& input : config_.inputs) {
      if (!input.name.empty()) add(input.name);
    }
    for (const auto& constant : config_.constants) add(constant.first);
    return named;
  }

  /// The model's own inputs that are still needed or that the user named, in its order, and then the user's cuts.
  std::vector<NamedEdge> all_inputs(const std::vector<NamedEdge>& named, const std::vector<NamedEdge>& outputs,
                                    const std::vector<int>& order) {
    std::set<Edge> read;
    for (const NamedEdge& output : outputs) read.insert(graph_.source(output.edge));
    for (const int id : order) {
      for (const Edge input : graph_.node(id).inputs) read.insert(graph_.source(input));
    }
    std::vector<NamedEdge> inputs;
    std::set<Edge> taken;
    const auto offer = [&](const std::string& name, Edge edge, bool keep) {
      const auto given = std::find_if(named.begin(), named.end(), [&](const auto& each) { return each.edge == edge; });
      if (given == named.end() && !keep && !read.contains(edge)) return;
      if (taken.insert(edge).second) inputs.push_back({given == named.end() ? name : given->name, edge});
    };
    // Callers of a whole signature feed all of its inputs, used or not.
    const auto in_signature = [&](const NamedEdge& input) { return entry_of(input.edge) != nullptr; };
    const bool whole = config_.outputs.empty() && std::all_of(named.begin(), named.end(), in_signature);
    for (const auto& entry : signature_.inputs) {
      offer(entry.key, graph_.at(entry.tensor), whole && find_dtype(entry.type_code));
    }
    const std::vector<NodeDef>& nodes = model_.graph().body.nodes;
    for (int id = 0; id < std::ssize(nodes); ++id) {
      if (is_placeholder(nodes[id].op)) offer(graph_.name_of({id, 0}), {id, 0}, false);
    }
    for (const NamedEdge& input : named) offer(input.name, input.edge, true);
    return inputs;
  }

  const Signature::Entry* entry_of(Edge edge) const {
    for (const auto& entry : signature_.inputs) {
      if (graph_.at(entry.tensor) == edge) return &entry;
    }
    return nullptr;
  }

  DeclaredInput declare(const NamedEdge& input) {
    return with_context([&] { return format("input '{}'", printable(input.name)); },
                        [&] {
                          const Signature::Entry* entry = entry_of(input.edge);
                          auto [dtype, sizes] = entry != nullptr
                                                    ? GuessedType{read_dtype(entry->type_code), entry->shape}
                                                    : guess_type(model_, graph_, input.edge, context_.builder);
                          if (!sizes && entry != nullptr)
                            sizes = guess_type(model_, graph_, input.edge, context_.builder).shape;
                          // Until graph version 22 an unknown shape was written as a scalar's.
                          if (sizes && sizes->empty() && model_.graph().producer < 22) sizes.reset();
                          DeclaredInput declared{input.name, dtype, {}};
                          if (sizes) declared.shape.emplace();
                          for (const std::int64_t size : sizes.value_or(Ints{})) declared.shape->push_back({size});
                          return declared;
                        });
  }

  ReadContext& context_;
  const Config& config_;
  Model model_;
  Signature signature_;
  FlatGraph graph_;
};

}  // namespace
}  // namespace kiln::tensorflow

namespace kiln {

Reader tensorflow_reader() {
  const auto read = [](const ModelSource& source, ReadContext& context) { tensorflow::Reading(source, context).run(); };
  return {"TensorFlow", tensorflow::is_tensorflow_model, read, tensorflow::rule_names};
}

}  // namespace kiln
