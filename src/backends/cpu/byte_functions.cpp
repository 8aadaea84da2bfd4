#include "backends/cpu/byte_functions.hpp"

#include <algorithm>
#include <unordered_map>

#include "backends/cpu/microcode.hpp"
#include "backends/fuser.hpp"
#include "backends/reference/reference.hpp"
#include "ir/rewrite.hpp"
#include "support/numeric.hpp"

namespace kiln::cpu {
namespace {

/// A table is made at each run, so a longer chain starts another.
constexpr std::size_t kMostTableInstructions = 128;

bool is_single_number(Value value) { return product(value.shape()) == 1; }
bool makes_bytes(const Instruction& step) { return step.code == Opcode::kSaturate && is_8bit(step.type); }

/// The instructions of a program that lead from one of them, which becomes input 0, to another.
class Excerpt {
 public:
  /// With a `start` of -1, input 0 stays what it is.
  Excerpt(const Program& whole, int start, int end) : whole_(whole.code), start_(start), places_(whole_.size(), -1) {
    place_of(end);
  }

  Program program;
  std::vector<int> inputs;  ///< Those of the whole program that are this one's from 1 on.

 private:
  int place_of(int index) {
    if (places_[index] >= 0) return places_[index];
    Instruction step = whole_[index];
    if (index == start_) {
      step = {.code = Opcode::kInput, .type = step.type};
    } else if (step.code == Opcode::kInput && (step.a != 0 || start_ >= 0)) {
      inputs.push_back(step.a);
      step.a = static_cast<int>(inputs.size());
    }
    int* operands[] = {&step.a, &step.b, &step.c};
    for (int i = 0; i < step.operand_count(); ++i) *operands[i] = place_of(*operands[i]);
    program.code.push_back(step);
    return places_[index] = static_cast<int>(program.code.size()) - 1;
  }

  std::span<const Instruction> whole_;
  int start_;
  std::vector<int> places_;
};

int last_of(const Program& program) { return static_cast<int>(program.code.size()) - 1; }

/// The instruction whose bytes start the function, or -1.
int byte_function_start(const Node& product) {
  const Program& epilogue = *epilogue_of(product.op);
  if (epilogue.code.size() > kMostTableInstructions) return -1;
  // Without a table to gain, the kernel itself makes the first round trip from floats to bytes and back.
  bool is_worth_a_layer = is_8bit(product.output().dtype());
  for (int start = 0; start < last_of(epilogue); ++start) {
    if (!makes_bytes(epilogue.code[start])) continue;
    const auto is_number = [&](int input) { return input > 0 && is_single_number(product.inputs[input + 1]); };
    if (is_worth_a_layer && std::ranges::all_of(Excerpt(epilogue, start, last_of(epilogue)).inputs, is_number)) {
      return start;
    }
    is_worth_a_layer = true;
  }
  return -1;
}

/// What some element-wise nodes make of one tensor of bytes, `inputs[0]`, and of single numbers.
struct ByteFunction {
  Program program;
  std::vector<Value> inputs;
  std::vector<const Node*> nodes;

  int read(Value value) {
    const auto index = std::ranges::find(inputs, value) - inputs.begin();
    if (index == std::ssize(inputs)) inputs.push_back(value);
    return program.input(static_cast<int>(index), value.dtype());
  }
  int call(const ByteFunction& other) {
    std::vector<int> operands;
    for (const Value input : other.inputs) operands.push_back(read(input));
    nodes.insert(nodes.end(), other.nodes.begin(), other.nodes.end());
    return program.call(other.program, operands);
  }
};
using ByteFunctions = std::unordered_map<Value, ByteFunction>;

/// The one tensor of bytes from which all of a node's operands come, or nothing.
Value byte_source(const Node& node, const ByteFunctions& known) {
  Value source;
  for (const Value input : node.inputs) {
    if (is_single_number(input)) continue;
    const auto made = known.find(input);
    const Value own = made != known.end() ? made->second.inputs[0] : input;
    if (!is_8bit(own.dtype()) || own.shape() != node.output().shape() || (source && own != source)) return {};
    source = own;
  }
  return source;
}

std::optional<ByteFunction> byte_function_of(const Node& node, const ByteFunctions& known, const Reporter& reporter) {
  if (!is_elementwise(node.op)) return std::nullopt;
  const auto decline = [&](Objection why) {
    const auto made = std::ranges::find_if(node.inputs, [&](Value input) { return known.contains(input); });
    if (made != node.inputs.end()) report_decline(reporter, DevicePass::kByteFunctionFusion, made->node(), node, why);
    return std::nullopt;
  };
  const DType type = node.output().dtype();
  const Value source = byte_source(node, known);
  if (!source) return decline("the result depends on more than one tensor");
  if (type != DType::kFloat32 && !is_8bit(type)) return decline("the result is neither bytes nor float32");

  ByteFunction function = {.inputs = {source}};
  std::vector<int> operands;
  for (const Value input : node.inputs) {
    const auto made = known.find(input);
    operands.push_back(made != known.end() ? function.call(made->second) : function.read(input));
  }
  Program& program = function.program;
  const int result = program.call(to_program(node.op, dtypes_of(node.inputs)), operands);
  function.nodes.push_back(&node);
  if (program.code.size() > kMostTableInstructions) return decline("the chain is too long for one table");
  if (may_fault(program)) return decline("a byte that is not in the tensor could raise an error");
  if (result != last_of(program) || !translate(portable_routines, program, dtypes_of(function.inputs), type)) {
    return decline("no kernel computes the chain");
  }
  return function;
}

}  // namespace

bool ends_in_byte_function(const Node& product) { return byte_function_start(product) >= 0; }

Value detach_byte_function(Builder& b, const Node& product, const std::vector<Value>& operands) {
  const Program& epilogue = *epilogue_of(product.op);
  const auto add = [&](const Op& op, std::vector<Value> inputs, const Excerpt& part) {
    for (const int input : part.inputs) inputs.push_back(operands[input + 1]);
    return b.add(op, inputs);
  };
  const int start = byte_function_start(product);
  const Excerpt kept(epilogue, -1, start), rest(epilogue, start, last_of(epilogue));
  const Value bytes = add(with_epilogue(product.op, kept.program), {operands[0], operands[1]}, kept);
  return add(op::Map{rest.program}, {bytes}, rest);
}

std::optional<Graph> join_byte_functions(const Graph& graph, const Reporter& reporter) {
  ByteFunctions functions;
  for (const Node* node : graph.nodes()) {
    if (std::optional<ByteFunction> function = byte_function_of(*node, functions, reporter)) {
      functions.emplace(node->output(), std::move(*function));
    }
  }
  std::erase_if(functions, [](const auto& entry) {
    const auto& [value, function] = entry;
    return !is_8bit(value.dtype()) || (function.nodes.size() == 1 && value.input(0) == function.inputs[0]);
  });
  if (functions.empty()) return std::nullopt;
  return rewrite(graph, reference::evaluate, [&](Rewriter& rewriter, const Node& old) -> std::vector<Value> {
    const auto found = is_elementwise(old.op) ? functions.find(old.output()) : functions.end();
    if (found == functions.end()) return {};
    const ByteFunction& function = found->second;
    for (const Node* node : function.nodes) rewriter.absorb(*node);
    std::vector<Value> inputs;
    for (const Value input : function.inputs) inputs.push_back(rewriter[input]);
    return {rewriter.builder().add(op::Map{function.program}, inputs)};
  });
}

}  // namespace kiln::cpu
