#include <algorithm>

#include "backends/cpu/prepare.hpp"
#include "backends/cpu/product.hpp"
#include "backends/cpu/steps.hpp"
#include "backends/faults.hpp"
#include "backends/reference/reference.hpp"
#include "ir/compose.hpp"
#include "ir/packed_weights.hpp"
#include "ir/rewrite.hpp"
#include "support/numeric.hpp"

namespace kiln::cpu {
namespace {

bool touches_halves(const Node& node) {
  const auto narrow = [](Value value) { return is_half(value.dtype()); };
  const std::vector<Value> outputs = node.outputs();
  return std::any_of(node.inputs.begin(), node.inputs.end(), narrow) ||
         std::any_of(outputs.begin(), outputs.end(), narrow);
}

bool only_moves_elements(const Op& op) {
  return op.is<op::Reshape>() || op.is<op::Transpose>() || op.is<op::Slice>() || op.is<op::Expand>() ||
         op.is<op::Concat>() || op.is<op::Pad>() || op.is<op::Gather>();
}

/// Whether a Gather's table is also a MatMul's weights, so that it can read that kernel's copy.
bool is_tied_table(const Graph& graph, const Node& gather) {
  const Value table = matrix_read_by_rows(gather);
  return table && std::ranges::any_of(graph.users(table), [&](const Node* user) {
           return user->op.is<op::MatMul>() && matrix_read_by_rows(*user) == table;
         });
}

/// Those beside a depthwise convolution are quicker in one layer with it, which takes floats.
bool is_dense_bfloat_conv(const Graph& graph, const Node& node) {
  const auto is_grouped = [](const Node* other) {
    return other->op.is<op::Conv>() && other->op.as<op::Conv>()->groups > 1;
  };
  return takes_bfloat_images(node) && has_quick_epilogue(node) && !is_grouped(&node.inputs[0].node()) &&
         std::ranges::none_of(graph.users(node.output()), is_grouped);
}

bool is_between_bfloat_convs(const Graph& graph, Value value) {
  const auto is_conv = [&](const Node* node) { return is_dense_bfloat_conv(graph, *node); };
  return value.dtype() == DType::kBFloat16 && is_conv(&value.node()) && !graph.is_output(value) &&
         std::ranges::all_of(graph.users(value), is_conv);
}

/// Every 16-bit value gets a float32 twin, which is what later nodes read. The narrow value is a Cast of its twin, and
/// so is dropped unless it is an output.
class Widener {
 public:
  Widener(const Graph& graph, const Config& config, bool keeps_bfloats)
      : twins_(graph.value_count()),
        config_(config),
        strict_(config.strict_types),
        keeps_bfloats_(keeps_bfloats && !strict_) {}

  std::vector<Value> operator()(Rewriter& rewriter, const Node& node) {
    const Op& op = node.op;
    if (!touches_halves(node) || node.inputs.empty() || op.is<op::Opaque>() || !subgraphs_of(op).empty()) return {};
    if (op.is<op::BitCast>()) return {};
    // Rows are picked from a narrow table before they are widened.
    const bool is_tied = op.is<op::Gather>() && is_tied_table(rewriter.graph(), node);
    if (op.is<op::Gather>() && node.inputs[0].constant() != nullptr && !is_tied) return {};
    Builder& b = rewriter.builder();
    if (op.is<op::Unpack>()) return widened_unpack(rewriter, node);
    std::vector<Value> operands;
    std::vector<DType> dtypes;
    const auto stays_narrow = [&](Value value) {
      return keeps_bfloats_ && is_between_bfloat_convs(rewriter.graph(), value);
    };
    for (const Value input : node.inputs) {
      const bool is_weights = is_product(op) && operands.size() == 1;
      const bool is_kept = stays_narrow(is_weights ? node.inputs[0] : input);
      operands.push_back(is_kept ? rewriter[input] : twin(rewriter, input, is_tied || is_weights));
      dtypes.push_back(input.dtype());
    }

    const Program* epilogue = epilogue_of(op);
    if (stays_narrow(node.output()) || stays_narrow(node.inputs[0])) {
      Program program = epilogue->empty() ? Program() : widened(node, *epilogue);
      if (program.empty()) program.input(0, DType::kFloat32);
      if (stays_narrow(node.output())) {
        program.cast(static_cast<int>(program.code.size()) - 1, DType::kBFloat16);
        return {b.add(with_epilogue(op, program), operands)};
      }
      const Value wide = twins_[node.output().id()] = b.add(with_epilogue(op, program), operands);
      return {cast(b, wide, node.output().dtype())};
    }
    const bool has_program = is_elementwise(op) || (epilogue != nullptr && !epilogue->empty());
    std::vector<Value> results;
    if (const auto* conversion = op.as<op::Cast>(); conversion != nullptr && !strict_) {
      results = {cast(b, operands[0], is_half(conversion->to) ? DType::kFloat32 : conversion->to)};
    } else if (has_program) {
      const Program program = widened(node, epilogue != nullptr ? *epilogue : to_program(op, dtypes));
      results = b.add_multi(epilogue != nullptr ? with_epilogue(op, program) : Op(op::Map{program}), operands);
    } else {
      results = b.add_multi(op, operands);
    }
    for (int i = 0; Value & result : results) {
      const Value old = node.output(i++);
      if (!is_half(old.dtype())) continue;
      if (strict_ && !has_program && !only_moves_elements(op)) {
        result = b.add(op::Map{widened(node, Program::cast(DType::kFloat32, old.dtype()))}, {result});
      }
      twins_[old.id()] = result;
      result = cast(b, result, old.dtype());
    }
    return results;
  }

 private:
  std::vector<Value> widened_unpack(Rewriter& rewriter, const Node& node) {
    op::Unpack unpack = *node.op.as<op::Unpack>();
    if (!is_half(unpack.to)) return {};
    unpack.to = DType::kFloat32;
    const Value wide = twins_[node.output().id()] = rewriter.builder().add(unpack, rewriter.operands(node));
    return {cast(rewriter.builder(), wide, node.output().dtype())};
  }

  /// A product's kernel widens its weights itself.
  Value twin(Rewriter& rewriter, Value old, bool is_packed) {
    const Value value = rewriter[old];
    if (!is_half(old.dtype())) return value;
    Builder& b = rewriter.builder();
    if (old.constant() != nullptr && is_packed) return b.add(op::Cast{DType::kFloat32}, {value});
    Value& wide = twins_[old.id()];
    if (!wide)
      wide =
          old.constant() != nullptr ? b.fold(op::Cast{DType::kFloat32}, {value})[0] : cast(b, value, DType::kFloat32);
    return wide;
  }

  Program widened(const Node& node, Program program) const {
    if (strict_ && reports_overflow(node, config_)) program = reporting_overflow(std::move(program));
    for (Instruction& step : program.code) {
      if (!strict_ && is_half(step.type)) step.type = DType::kFloat32;
    }
    if (is_half(program.result_type())) {
      program.code.push_back({.code = Opcode::kCast, .a = static_cast<int>(program.code.size()) - 1});
    }
    return program;
  }

  std::vector<Value> twins_;
  const Config& config_;
  bool strict_, keeps_bfloats_;
};

}  // namespace

std::optional<Graph> widen_halves(const Graph& graph, const Config& config, bool keeps_bfloats) {
  if (std::none_of(graph.nodes().begin(), graph.nodes().end(),
                   [](const Node* node) { return touches_halves(*node); })) {
    return std::nullopt;
  }
  return rewrite(graph, reference::evaluate, Widener(graph, config, keeps_bfloats));
}

}  // namespace kiln::cpu
