#include "ir/program.hpp"

#include <algorithm>

#include "support/format.hpp"
#include "support/numeric.hpp"

namespace kiln {
namespace {

int append(Program& program, const Instruction& instruction) {
  program.code.push_back(instruction);
  return static_cast<int>(program.code.size()) - 1;
}

DType type_at(const Program& program, int index) { return program.code[static_cast<std::size_t>(index)].type; }

/// Instruction `index` in a type that arithmetic may use.
int widened(Program& program, int index) { return program.cast(index, compute_type(type_at(program, index))); }

bool is_well_typed(const Program& program, const Instruction& step, std::span<const DType> inputs) {
  const auto type = [&](int index) { return type_at(program, index); };
  const auto computes = [&](int index) { return compute_type(type(index)) == type(index); };
  switch (step.code) {
    case Opcode::kInput:
      return step.a >= 0 && step.a < std::ssize(inputs) && compute_type(inputs[step.a]) == step.type;
    case Opcode::kLiteral:
      return compute_type(step.type) == step.type;
    case Opcode::kUnary:
      return computes(step.a) && result_type(step.unary, type(step.a)) == step.type;
    case Opcode::kBinary:
      return computes(step.a) && type(step.a) == type(step.b) && result_type(step.binary, type(step.a)) == step.type;
    case Opcode::kWhere:
      return computes(step.b) && type(step.a) == DType::kBool && type(step.b) == step.type && type(step.c) == step.type;
    case Opcode::kCast:
      return true;
    case Opcode::kSaturate:
      return computes(step.a) && is_float(type(step.a)) && is_integer(step.type);
  }
  return false;
}

}  // namespace

std::string_view nth_name(std::string_view names, std::size_t index) {
  for (; index > 0; --index) {
    const std::size_t comma = names.find(',');
    if (comma == std::string_view::npos) return {};
    names.remove_prefix(comma + 2);
  }
  return names.substr(0, names.find(','));
}

DType compute_type(DType dtype) { return is_float(dtype) && size_of(dtype) < 4 ? DType::kFloat32 : dtype; }

DType result_type(UnaryFn fn, DType operand) {
  bool allowed = is_float(operand);
  switch (fn) {
    case UnaryFn::kAbs:
    case UnaryFn::kNeg:
    case UnaryFn::kSign:
    case UnaryFn::kRelu:
      allowed = operand != DType::kBool;
      break;
    case UnaryFn::kNot:
      allowed = !allowed;
      break;
    default:
      break;
  }
  if (!allowed) refuse("{} does not take {}", to_string(fn), to_string(operand));
  return fn == UnaryFn::kIsNan || fn == UnaryFn::kIsInf ? DType::kBool : operand;
}

DType result_type(BinaryFn fn, DType operand) {
  bool allowed = operand != DType::kBool;
  switch (fn) {
    case BinaryFn::kEqual:
    case BinaryFn::kLess:
    case BinaryFn::kLessEqual:
      return DType::kBool;
    case BinaryFn::kMin:
    case BinaryFn::kMax:
      return operand;
    case BinaryFn::kAnd:
    case BinaryFn::kOr:
    case BinaryFn::kXor:
      allowed = !is_float(operand);
      break;
    case BinaryFn::kShiftLeft:
    case BinaryFn::kShiftRight:
      allowed = is_integer(operand);
      break;
    default:
      break;
  }
  if (!allowed) refuse("{} does not take {}", to_string(fn), to_string(operand));
  return operand;
}

int Instruction::operand_count() const {
  switch (code) {
    case Opcode::kInput:
    case Opcode::kLiteral:
      return 0;
    case Opcode::kBinary:
      return 2;
    case Opcode::kWhere:
      return 3;
    default:
      return 1;
  }
}

Program Program::cast(DType from, DType to) {
  Program program;
  program.cast(program.input(0, from), to);
  return program;
}

int Program::input_count() const {
  int count = 0;
  for (const Instruction& step : code) count = std::max(count, step.code == Opcode::kInput ? step.a + 1 : 0);
  return count;
}

int Program::input(int index, DType stored) { return append(*this, {Opcode::kInput, compute_type(stored), index}); }

int Program::literal(DType type, double value) {
  if (!is_float(type)) return integer_literal(type, Tensor::from_doubles(type, {}, {value}).to_ints()[0]);
  return append(*this, {.code = Opcode::kLiteral, .type = compute_type(type), .real = round_to(type, value)});
}

int Program::integer_literal(DType type, std::int64_t value) {
  if (is_float(type)) return literal(type, static_cast<double>(value));
  return append(*this, {.code = Opcode::kLiteral, .type = type, .integer = value});
}

int Program::unary(UnaryFn fn, int a) {
  a = widened(*this, a);
  return append(*this, {.code = Opcode::kUnary, .type = kiln::result_type(fn, type_at(*this, a)), .a = a, .unary = fn});
}

int Program::binary(BinaryFn fn, int a, int b) {
  a = widened(*this, a);
  b = widened(*this, b);
  const DType type = kiln::result_type(fn, type_at(*this, a));
  return append(*this, {.code = Opcode::kBinary, .type = type, .a = a, .b = b, .binary = fn});
}

int Program::where(int condition, int a, int b) {
  a = widened(*this, a);
  b = widened(*this, b);
  return append(*this, {Opcode::kWhere, type_at(*this, a), condition, a, b});
}

int Program::cast(int a, DType to) { return type_at(*this, a) == to ? a : append(*this, {Opcode::kCast, to, a}); }

int Program::saturate(int a, DType to) { return append(*this, {Opcode::kSaturate, to, widened(*this, a)}); }

int Program::call(const Program& other, std::span<const int> inputs) {
  std::vector<int> placed;
  for (Instruction step : other.code) {
    if (step.code == Opcode::kInput) {
      placed.push_back(cast(inputs[static_cast<std::size_t>(step.a)], step.type));
      continue;
    }
    int* operands[] = {&step.a, &step.b, &step.c};
    for (int i = 0; i < step.operand_count(); ++i) *operands[i] = placed[static_cast<std::size_t>(*operands[i])];
    placed.push_back(append(*this, step));
  }
  return placed.back();
}

void Program::verify(std::span<const DType> inputs) const {
  if (code.empty()) refuse("an element-wise program is empty");
  for (int i = 0; i < std::ssize(code); ++i) {
    const Instruction& step = code[static_cast<std::size_t>(i)];
    const int operands[] = {step.a, step.b, step.c};
    const bool ordered =
        std::all_of(operands, operands + step.operand_count(), [&](int at) { return at >= 0 && at < i; });
    if (!ordered || !is_well_typed(*this, step, inputs)) {
      refuse("instruction {} ({}) of an element-wise program does not fit its operands", i, to_string(step.code));
    }
  }
}

bool is_quantizing(const Instruction& step) {
  return is_fp8(step.type) || (step.code == Opcode::kSaturate && is_8bit(step.type));
}

std::string to_string(const Program& program) {
  std::vector<int> uses(program.code.size());
  for (const Instruction& step : program.code) {
    const int operands[] = {step.a, step.b, step.c};
    for (int i = 0; i < step.operand_count(); ++i) ++uses[static_cast<std::size_t>(operands[i])];
  }
  std::vector<std::string> texts;
  std::string shared;  // Results used more than once get names, so that the text stays linear in the program.
  for (const Instruction& step : program.code) {
    const int indices[] = {step.a, step.b, step.c};
    std::vector<std::string> operands;
    for (int i = 0; i < step.operand_count(); ++i) operands.push_back(texts[static_cast<std::size_t>(indices[i])]);
    std::string text;
    switch (step.code) {
      case Opcode::kInput:
        text = format("x{}", step.a);
        break;
      case Opcode::kLiteral:
        text = step.type == DType::kFloat32 ? format("{}", static_cast<float>(step.real))
               : is_float(step.type)        ? format("{}", step.real)
                                            : format("{}", step.integer);
        break;
      case Opcode::kUnary:
        text = to_string(step.unary);
        break;
      case Opcode::kBinary:
        text = to_string(step.binary);
        break;
      case Opcode::kWhere:
        text = "Where";
        break;
      default:
        text = format("{}<{}>", to_string(step.code), to_string(step.type));
    }
    if (!operands.empty()) text += format("({})", join(operands));
    if (!operands.empty() && uses[texts.size()] > 1) {
      shared += format("t{} = {}; ", texts.size(), text);
      text = format("t{}", texts.size());
    }
    texts.push_back(std::move(text));
  }
  return texts.empty() ? "" : shared + texts.back();
}

}  // namespace kiln
