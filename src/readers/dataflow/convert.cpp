// From a Network to a Graph.
#include <algorithm>

#include "ir/limits.hpp"
#include "kiln/custom_op.hpp"
#include "readers/dataflow/call.hpp"
#include "readers/dataflow/json.hpp"
#include "support/pattern.hpp"

namespace kiln::dataflow {
namespace {

/// The shape that the user gave for an input, with -1 where it varies.
std::optional<Ints> shape_from_user(const Input& input) {
  if (input.shape) return input.shape;
  std::vector<Ints> shapes;
  for (const auto& shape : {input.min, input.opt, input.max}) {
    if (shape) shapes.push_back(*shape);
  }
  for (const Tensor& sample : input.samples) shapes.push_back(sample.shape());
  if (shapes.empty()) return std::nullopt;
  for (const Ints& other : shapes) {
    for (std::size_t i = 0; i < std::min(other.size(), shapes[0].size()); ++i) {
      if (other[i] != shapes[0][i]) shapes[0][i] = -1;
    }
  }
  return shapes[0];
}

/// Neither framework holds an input to the shape in the file, so that gives way wherever the user's differs.
DeclaredInput declare(const Variable& variable, const Input* input) {
  DeclaredInput declared{variable.name, variable.dtype, std::nullopt, variable.format};
  std::optional<Ints> wanted = input ? shape_from_user(*input) : std::nullopt;
  if (!variable.shape || (wanted && wanted->size() != variable.shape->size())) {
    declared.format.clear();
    return declared;
  }
  // A shape in the caller's layout does not line up with the model's.
  if (input && !input->format.empty() && input->format != variable.format) wanted.reset();
  declared.shape.emplace();
  for (std::size_t i = 0; i < variable.shape->size(); ++i) {
    const std::int64_t size = (*variable.shape)[i];
    declared.shape->push_back({size < 0 || (wanted && (*wanted)[i] != size) ? -1 : size});
  }
  return declared;
}

class Converter {
 public:
  Converter(const Network& network, const RuleTable& rules, const char* framework, ReadContext& context)
      : network_(network),
        rules_(rules),
        framework_(framework),
        context_(context),
        b_(context.builder),
        is_cut_(network.variables.size()),
        is_needed_(network.variables.size()) {}

  void run() {
    const std::vector<std::pair<std::string, int>> outputs = wanted_outputs();
    for (const Input& input : context_.config.inputs) cut_at(input.name);
    for (const auto& [name, value] : context_.config.constants) cut_at(name);
    for (const auto& [name, variable] : outputs) is_needed_[variable] = true;
    find_needed(network_.operations);
    UnsupportedOps unknown;
    find_unknown(network_.operations, unknown);
    unknown.refuse_if_any(framework_,
                          format("In Python, fallback=\"{}\" leaves them to {}.", lowercase(framework_), framework_));
    add_parameters();
    declare_inputs();
    const std::vector<Operation>& operations = network_.operations;
    for (std::size_t i = 0; i < operations.size(); ++i) {
      context_.reporter.progress("reading", static_cast<double>(i) / static_cast<double>(operations.size()));
      build_if_needed(operations[i], b_, values_);
    }
    for (const auto& [name, variable] : outputs) b_.output(name, values_[variable]);
  }

 private:
  using Environment = std::map<int, Value>;  ///< By variable.

  /// A tensor by its own name, an output's, or its operation's. Of several variables of one name, the last counts.
  int find_variable(const std::string& name) const {
    std::vector<std::string> names;
    for (const auto& [output, variable] : network_.outputs) {
      if (output == name) return variable;
    }
    for (int i = static_cast<int>(network_.variables.size()); i-- > 0;) {
      if (network_.variables[i].name == name) return i;
      names.push_back(network_.variables[i].name);
    }
    for (const Operation& operation : network_.operations) {
      if (operation.name == name && !operation.results.empty()) return operation.results[0];
    }
    refuse("the model has no tensor named '{}'.{}", printable(name), suggestion(name, names));
  }

  std::vector<std::pair<std::string, int>> wanted_outputs() const {
    std::vector<std::pair<std::string, int>> outputs;
    for (const std::string& name : context_.config.outputs) outputs.emplace_back(name, find_variable(name));
    if (outputs.empty() && network_.outputs.empty()) refuse("it marks no output: name some with the setting 'outputs'");
    return outputs.empty() ? network_.outputs : outputs;
  }

  bool is_model_input(int index) const {
    return network_.variables[index].producer < 0 && !network_.variables[index].is_parameter;
  }

  void cut_at(const std::string& name) {
    if (name.empty()) return;
    for (int i = 0; i < std::ssize(network_.variables); ++i) {
      if (is_model_input(i) && network_.variables[i].name == name) return;
    }
    const int index = find_variable(name);
    if (!is_cut_[index]) cuts_.emplace_back(name, index);
    is_cut_[index] = true;
  }

  bool is_needed(const Operation& operation) const {
    return std::ranges::any_of(operation.results, [&](int result) { return is_needed_[result] && !is_cut_[result]; });
  }

  void find_needed(const std::vector<Operation>& operations) {
    for (auto operation = operations.rbegin(); operation != operations.rend(); ++operation) {
      if (!is_needed(*operation)) continue;
      for (const Block& block : operation->blocks) {
        for (const int variable : block.results) is_needed_[variable] = true;
        find_needed(block.operations);
      }
      for (const std::vector<int>& operand : operation->operands) {
        for (const int variable : operand) is_needed_[variable] = true;
      }
    }
  }

  void find_unknown(const std::vector<Operation>& operations, UnsupportedOps& unknown) const {
    for (const Operation& operation : operations) {
      if (!is_needed(operation)) continue;
      const bool is_custom = context_.is_custom && context_.is_custom(operation.type);
      if (!rules_.find(operation.type) && !is_custom) unknown.add(operation.type, operation.name);
      for (const Block& block : operation.blocks) find_unknown(block.operations, unknown);
    }
  }

  void declare_inputs() {
    std::vector<std::pair<std::string, int>> fed;
    for (int i = 0; i < std::ssize(network_.variables); ++i) {
      if (is_needed_[i] && is_model_input(i)) fed.emplace_back(network_.variables[i].name, i);
    }
    fed.insert(fed.end(), cuts_.begin(), cuts_.end());
    const std::vector<Input>& given = context_.config.inputs;
    std::vector<DeclaredInput> declared;
    for (const auto& [name, index] : fed) {
      const Input* input =
          declared.size() < given.size() && given[declared.size()].name.empty() ? &given[declared.size()] : nullptr;
      for (const Input& candidate : given) input = candidate.name == name ? &candidate : input;
      declared.push_back(declare(network_.variables[index], input));
      declared.back().name = name;
    }
    const Values inputs = context_.declare_inputs(declared);
    for (std::size_t i = 0; i < fed.size(); ++i) values_[fed[i].second] = inputs[i];
  }

  void add_parameters() {
    std::vector<std::string> missing;
    for (std::size_t i = 0; i < network_.variables.size(); ++i) {
      const Variable& variable = network_.variables[i];
      if (!is_needed_[i] || is_cut_[i] || !variable.is_parameter) continue;
      if (variable.data) {
        values_[static_cast<int>(i)] = b_.weight(variable.name, *variable.data);
      } else {
        missing.push_back(format("'{}'", printable(variable.name)));
      }
    }
    if (missing.empty()) return;
    const std::size_t count = missing.size();
    missing.resize(std::min<std::size_t>(count, 3));
    refuse("{} of its parameters, such as {}, are not in {}. The setting 'params' takes their file, or arrays by name",
           count, join(missing), network_.parameter_source);
  }

  static Values values_of(const std::vector<int>& variables, const Environment& values) {
    Values found;
    for (const int variable : variables) {
      if (!values.contains(variable)) refuse("it reads a tensor that is made inside another block");
      found.push_back(values.at(variable));
    }
    return found;
  }

  /// Adds what the blocks of `operation` read of `values`.
  void find_captured(const Operation& operation, const Environment& values, Environment& captured) const {
    const auto note = [&](const std::vector<int>& variables) {
      for (const int variable : variables) {
        if (values.contains(variable)) captured[variable] = values.at(variable);
      }
    };
    for (const Block& block : operation.blocks) {
      note(block.results);
      for (const Operation& inner : block.operations) {
        if (!is_needed(inner)) continue;
        std::ranges::for_each(inner.operands, note);
        find_captured(inner, values, captured);
      }
    }
  }

  void offer_blocks(const Operation& operation, const Environment& values, Call& call) {
    Environment captured;
    find_captured(operation, values, captured);
    for (const auto& [variable, value] : captured) call.captured.push_back(value);
    call.build_block = [this, &operation, captured](std::size_t index, Builder& inner, const Values& seen,
                                                    const Values& arguments) {
      if (index >= operation.blocks.size() || operation.blocks[index].arguments.size() != arguments.size()) {
        refuse("its block {} is missing, or does not take {} arguments", index, arguments.size());
      }
      const Block& block = operation.blocks[index];
      Environment own = captured;
      for (auto next = seen.begin(); auto& [variable, value] : own) value = *next++;
      for (std::size_t i = 0; i < arguments.size(); ++i) own[block.arguments[i]] = arguments[i];
      for (const Operation& each : block.operations) build_if_needed(each, inner, own);
      inner.set_sources({{operation.name, operation.type}});
      return values_of(block.results, own);
    };
  }

  void build_if_needed(const Operation& operation, Builder& b, Environment& values) {
    if (!is_needed(operation)) return;
    if (++built_ > kMaxNodes) refuse("the model expands to more than {} nodes", kMaxNodes);
    with_context([&] { return format("node '{}' ({})", printable(operation.name), printable(operation.type)); },
                 [&] { build(operation, b, values); });
  }

  /// By its rule if that takes it, and else by a custom op or the fallback.
  Values results_of(const Operation& operation, Builder& b, const Call& call) const {
    const auto leave = [&] {
      const std::string source = source_as_json(operation, network_, is_needed_, framework_);
      return context_.add_custom(b, {operation.type, attributes_as_json(operation), "", source}, call.operands());
    };
    const Config& config = context_.config;
    const Rule* rule = rules_.find(operation.type);
    const bool can_leave = !operation.source.empty() && context_.is_custom && context_.is_custom(operation.type);
    const bool is_excluded =
        config.fallback == lowercase(framework_) && names_node(config.exclude, operation.name, operation.type);
    if (can_leave && (!rule || is_excluded)) return leave();
    try {
      if (!rule) unsupported("leaving control flow to a custom op or the fallback");
      if (!operation.problem.empty()) refuse("{}", operation.problem);
      return rule->one ? Values{rule->one(b, call)} : rule->many(b, call);
    } catch (const ValueError& error) {
      if (!can_leave) throw;
      context_.reporter.warn(format("node '{}' ({}) is left to a custom op or the fallback: {}",
                                    printable(operation.name), printable(operation.type), error.what()));
      return leave();
    }
  }

  void build(const Operation& operation, Builder& b, Environment& values) {
    std::vector<Values> operands;
    for (const std::vector<int>& operand : operation.operands) operands.push_back(values_of(operand, values));
    b.set_sources({{operation.name, operation.type}});
    Call call(b, operation, std::move(operands));
    offer_blocks(operation, values, call);
    const Values results = results_of(operation, b, call);
    for (std::size_t i = 0; i < operation.results.size(); ++i) {
      const int index = operation.results[i];
      if (!is_needed_[index] || is_cut_[index]) continue;
      if (i >= results.size() || !results[i]) unsupported(format("reading its result {}", i));
      const Variable& variable = network_.variables[index];
      // Programs from before Paddle had scalars declare them as vectors of one.
      values[index] = results[i].rank() == 0 && variable.shape == Ints{1} ? reshape(b, results[i], {1}) : results[i];
      b.name(values[index], variable.name);
    }
  }

  const Network& network_;
  const RuleTable& rules_;
  const char* framework_;
  ReadContext& context_;
  Builder& b_;
  std::vector<std::pair<std::string, int>> cuts_;
  std::vector<bool> is_cut_, is_needed_;
  Environment values_;
  std::int64_t built_ = 0;
};

}  // namespace

void convert(const Network& network, const RuleTable& rules, const char* framework, ReadContext& context) {
  Converter(network, rules, framework, context).run();
}

}  // namespace kiln::dataflow
