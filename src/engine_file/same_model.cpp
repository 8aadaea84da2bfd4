#include "engine_file/same_model.hpp"

#include <algorithm>
#include <bit>
#include <unordered_map>
#include <unordered_set>

#include "backends/reference/reference.hpp"
#include "ir/reflection.hpp"
#include "passes/bare_mean.hpp"
#include "passes/match.hpp"
#include "passes/passes.hpp"
#include "precision/hazards.hpp"
#include "precision/narrowing.hpp"
#include "precision/precision.hpp"
#include "support/format.hpp"
#include "support/hash.hpp"
#include "support/numeric.hpp"

namespace kiln {
namespace {

using Hash = std::uint64_t;

/// What two graphs may differ in and still have the same checksums. Both serve an engine that has no signature, whose
/// optimised graph must then stand for its model.
struct Leeway {
  /// Fusion and float types. Literals are compared as this type holds them.
  std::optional<DType> floats;
  /// Also what calibration adds: rounding, and sums and products with constants. The model's own are in the recipes.
  bool scales = false;
};

class Signer {
 public:
  /// One step of the computation.
  struct Part {
    Hash hash;
    const Node* node;
    std::string detail = {};  ///< If it is not the node's whole op.
  };

  Signer(const Graph& graph, const Leeway& leeway) : leeway_(leeway) {
    // Sizes are compared by their values where each symbol, in the order of their first use, has a size of its own.
    for (const Port& port : graph.inputs()) of(port.value.shape());
    whole = of_graph(graph, true);
  }

  Hash of_recipe(const Recipe& recipe) {
    if (const auto known = recipes.find(&recipe); known != recipes.end()) return known->second;
    Hash hash = !recipe.param.empty() ? mix_hash(of(recipe.param), of(recipe.type))
                : recipe.op           ? of(*recipe.op)
                                      : of(*recipe.data);
    for (const auto& operand : recipe.operands) hash = mix_hash(hash, of_recipe(*operand));
    if (leeway_.floats && recipe.op && recipe.op->is<op::Cast>()) hash = of_recipe(*recipe.operands.at(0));
    return recipes[&recipe] = hash;
  }

  std::vector<Part> parts;
  Hash whole = 0;
  std::unordered_map<const Recipe*, Hash> recipes;

 private:
  Hash of_graph(const Graph& graph, bool is_outermost) {
    std::vector<Hash> values(graph.value_count());
    for (Hash index = 0; const Port& port : graph.inputs()) {
      values[port.value.id()] = mix_hash(is_outermost ? of(port.name) : ++index, of(port.value.type()));
      parts.push_back(
          {values[port.value.id()], nullptr, format("its input '{}', {}", port.name, to_string(port.value.type()))});
    }
    Hash all = 0;
    for (const Node* node : graph.nodes()) {
      if (node->op.is<op::Input>()) continue;
      const Hash hash = of_node(*node, values);
      for (const Value result : node->outputs()) values[result.id()] = hash + result.index();
      if (node->results.empty()) all = mix_hash(all, hash);
    }
    for (const Port& port : graph.outputs()) {
      const Hash output = mix_hash(values[port.value.id()], is_outermost ? of(port.name) : 0);
      parts.push_back({output, nullptr, format("its output '{}', from {}", port.name, port.value.node().describe())});
      all = mix_hash(all, output);
    }
    return all;
  }

  Hash of_node(const Node& node, const std::vector<Hash>& values) {
    if (const auto* constant = node.op.as<op::Constant>()) return of_constant(*constant);
    const bool is_opened = leeway_.floats && (is_elementwise(node.op) || is_product(node.op));
    Hash hash = 0;
    if (!is_opened || is_product(node.op)) {
      hash = of(is_opened ? bare_product(node.op) : node.op);
      for (const Value operand : std::span(node.inputs).first(is_opened ? 2 : node.inputs.size())) {
        hash = mix_hash(hash, values[operand.id()]);
      }
      parts.push_back({hash, &node});
    }
    return is_opened ? of_program(node, hash, values) : hash;
  }

  static Op bare_product(const Op& product) {
    const auto* conv = product.as<op::Conv>();
    return conv ? op::Conv{conv->window, conv->groups} : with_epilogue(product, {});
  }

  Hash of_program(const Node& node, Hash accumulators, const std::vector<Hash>& values) {
    const Program program = program_of(node);
    const auto is_constant = [&](int at) {
      const Value operand =
          program.code[at].code == Opcode::kInput ? program_operand(node, program.code[at].a) : Value();
      return operand && operand.constant();
    };
    std::vector<Hash> results;
    for (Instruction step : program.code) {
      const bool is_affine =
          step.code == Opcode::kBinary &&
          (step.binary == BinaryFn::kAdd || step.binary == BinaryFn::kSub || step.binary == BinaryFn::kMul);
      const bool rounds =
          step.code == Opcode::kSaturate || (step.code == Opcode::kUnary && step.unary == UnaryFn::kRound);
      if (step.code == Opcode::kInput) {
        const Value operand = program_operand(node, step.a);
        results.push_back(operand ? values[operand.id()] : accumulators);
      } else if ((step.code == Opcode::kCast && is_float(step.type)) || (leeway_.scales && rounds)) {
        results.push_back(results[step.a]);
      } else if (leeway_.scales && is_affine && is_constant(step.a) != is_constant(step.b)) {
        results.push_back(results[is_constant(step.a) ? step.b : step.a]);
      } else {
        const int operands[] = {std::exchange(step.a, 0), std::exchange(step.b, 0), std::exchange(step.c, 0)};
        Hash hash = of(step);
        for (const int operand : std::span(operands, step.operand_count())) hash = mix_hash(hash, results[operand]);
        results.push_back(hash);
        parts.push_back({hash, &node, instruction_text(step)});
      }
    }
    return results.back();
  }

  static std::string instruction_text(const Instruction& step) {
    if (step.code == Opcode::kLiteral)
      return is_float(step.type) ? format("{:g}", step.real) : format("{}", step.integer);
    return std::string(step.code == Opcode::kUnary    ? to_string(step.unary)
                       : step.code == Opcode::kBinary ? to_string(step.binary)
                                                      : to_string(step.code));
  }

  Hash of_constant(const op::Constant& constant) {
    const Tensor& data = constant.data;
    if (constant.recipe) {
      const Hash hash = of_recipe(*constant.recipe);
      return leeway_.scales ? of(data.shape()) : hash;
    }
    if (leeway_.scales && (is_float(data.dtype()) || is_8bit(data.dtype()))) return of(data.shape());
    return of(leeway_.floats && is_float(data.dtype()) ? data.cast(*leeway_.floats) : data);
  }

  template <class T>
  Hash of(const T& value) {
    if constexpr (HasAttributes<T>) {
      // An attribute at its default does not count, so that a later release may add one.
      const T usual{};
      std::vector<Hash> defaults;
      for_each_attribute(usual, [&](std::string_view, const auto& field) { defaults.push_back(of(field)); });
      Hash hash = 1;
      auto next_default = defaults.begin();
      for_each_attribute(value, [&](std::string_view name, const auto& field) {
        if (const Hash own = of(field); own != *next_default++) hash = mix_hash(checksum(name, hash), own);
      });
      return hash;
    } else if constexpr (std::is_same_v<T, double>) {
      return std::bit_cast<Hash>(value);
    } else if constexpr (std::is_enum_v<T>) {
      return checksum(to_string(value));
    } else {
      return static_cast<Hash>(value);
    }
  }
  template <class T>
  Hash of(const std::vector<T>& values) {
    Hash hash = values.size();
    for (const T& value : values) hash = mix_hash(hash + 1, of(value));
    return hash;
  }
  Hash of(const Op& op) {
    return mix_hash(checksum(op.name()), op.visit([&](const auto& fields) { return of(fields); }));
  }
  static Hash of(const std::string& text) { return checksum(text); }
  Hash of(const Tensor& data) {
    return checksum({data.as<char>(), data.bytes()}, mix_hash(of(data.shape()), of(data.dtype())));
  }
  Hash of(const std::shared_ptr<const Graph>& graph) { return graph ? of_graph(*graph, false) : 0; }
  Hash of(const std::shared_ptr<const Recipe>& recipe) { return recipe ? of_recipe(*recipe) : 0; }
  Hash of(const Dim& dim) {
    for (const Dim& symbol : dim.symbols()) {
      const auto own = 1009 + 38 * std::ssize(sizes_.entries());
      if (!sizes_.find(symbol.symbol_name())) sizes_.set(symbol.symbol_name(), own);
    }
    return static_cast<Hash>(dim.evaluate(sizes_));
  }

  Leeway leeway_;
  Bindings sizes_;
};

std::string describe_part(const Signer::Part& part) {
  if (!part.node) return printable(part.detail);
  constexpr std::size_t kLongestOp = 240;
  std::string text = part.detail.empty() ? to_string(part.node->op).substr(0, kLongestOp) : part.detail;
  std::vector<std::string> constants, nodes;
  for (const Value operand : part.node->inputs) {
    if (part.detail.empty() && operand.constant()) constants.push_back(to_string(operand.node().op));
  }
  if (!constants.empty()) text += " with " + join(constants);
  for (const SourceNode& source : part.node->sources) nodes.push_back(format("'{}' ({})", source.name, source.op));
  return printable(format("its node {}, which computes {}", join(nodes, " or "), text));
}

[[noreturn]] void refuse_difference(const std::string& difference) {
  refuse(
      "it is another model, and a refit changes only weights. The first difference from the engine's is {}. Build "
      "this model anew",
      difference);
}

void require_same_parts(const Signer& given, Hash whole, const std::unordered_set<Hash>& known) {
  if (given.whole == whole) return;
  const auto differs =
      std::ranges::find_if(given.parts, [&](const Signer::Part& part) { return !known.contains(part.hash); });
  refuse_difference(differs == given.parts.end() ? "the list of its outputs" : describe_part(*differs));
}

Graph with_bare_means(const Graph& graph) {
  const auto bypass = [](Rewriter& rewriter, const Node& node) -> Replacement {
    if (node.results.size() != 1 || bare_mean(node.output()) == node.output()) return {};
    return {rewriter[bare_mean(node.output())]};
  };
  return transform_with_subgraphs(graph, reference::evaluate,
                                  [&](const Graph& each) { return rewrite(each, reference::evaluate, bypass); });
}

/// For an engine of release 0.1: optimises the model as its build did, in float32.
void require_same_optimised_graph(const Graph& given, const Model& model) {
  PassContext context{reference::evaluate, {}, resolve_pass_names(model.config.disable_passes)};
  // That release lacked these.
  context.disabled.insert(context.disabled.end(), {"log_fusion", "key_head_sharing", "rotary_recognition"});
  context.stored_elements = stored_elements(given);
  const Graph optimised = optimize_for_precision(with_bare_means(given), {}, context, {}).graph;

  const Leeway leeway{default_float_type(model.config).value_or(DType::kFloat32), !model.report.method.empty()};
  const Signer engine(*model.graph, leeway);
  Signer fresh(optimised, leeway);
  std::unordered_set<Hash> known;
  for (const Signer::Part& part : engine.parts) known.insert(part.hash);
  for (const auto& [recipe, hash] : engine.recipes) known.insert(hash);
  require_same_parts(fresh, engine.whole, known);
  for (const Node* node : optimised.nodes()) {
    for (const Value operand : node->inputs) {
      if (!operand.is_weight() || known.contains(fresh.of_recipe(*operand.as<op::Constant>()->recipe))) continue;
      refuse_difference(format("a constant that is folded into the weights of {}", node->describe()));
    }
  }
}

}  // namespace

std::vector<std::uint64_t> signature_of(const Graph& source) {
  const Signer signer(source, {});
  std::vector<Hash> signature;
  for (const Signer::Part& part : signer.parts) signature.push_back(part.hash);
  signature.push_back(signer.whole);
  return signature;
}

void require_same_model(const Graph& given, const Model& model) {
  const std::vector<Hash>& signature = model.source_signature;
  if (signature.empty()) {
    try {
      return require_same_optimised_graph(given, model);
    } catch (const ValueError& error) {
      refuse(
          "{}. The engine is from release 0.1, which compiled some ops differently: if this is the same model, give "
          "its "
          "weights alone, by name",
          error.what());
    }
  }
  require_same_parts(Signer(given, {}), signature.back(), {signature.begin(), signature.end()});
}

}  // namespace kiln
