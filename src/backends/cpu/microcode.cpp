#include "backends/cpu/microcode.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "backends/cpu/scalar_operations.hpp"
#include "support/numeric.hpp"

namespace kiln::cpu {
namespace {

// clang-format off
std::optional<Micro> vector_unary(UnaryFn fn) {
  using enum UnaryFn;
  constexpr std::pair<UnaryFn, Micro> kTable[] = {
      {kAbs, Micro::kAbs}, {kNeg, Micro::kNeg}, {kFloor, Micro::kFloor}, {kCeil, Micro::kCeil}, {kRound, Micro::kRound},
      {kSqrt, Micro::kSqrt}, {kReciprocal, Micro::kReciprocal}, {kExp, Micro::kExp}, {kErf, Micro::kErf},
      {kTanh, Micro::kTanh}, {kSigmoid, Micro::kSigmoid}, {kSoftplus, Micro::kSoftplus}, {kGelu, Micro::kGelu},
      {kGeluTanh, Micro::kGeluTanh}};
  for (const auto& [key, micro] : kTable) {
    if (key == fn) return micro;
  }
  return std::nullopt;
}

std::optional<Micro> vector_binary(BinaryFn fn, DType lanes) {
  using enum BinaryFn;
  struct Row { BinaryFn fn; std::optional<Micro> floats, integers; };
  constexpr Row kTable[] = {
      {kAdd, Micro::kAdd, Micro::kIntAdd}, {kSub, Micro::kSub, Micro::kIntSub}, {kMul, Micro::kMul, Micro::kIntMul},
      {kDiv, Micro::kDiv, {}}, {kMin, Micro::kMin, Micro::kIntMin}, {kMax, Micro::kMax, Micro::kIntMax},
      {kEqual, Micro::kEqual, Micro::kIntEqual}, {kLess, Micro::kLess, Micro::kIntLess},
      {kLessEqual, Micro::kLessEqual, Micro::kIntLessEqual}, {kAnd, {}, Micro::kAnd}, {kOr, {}, Micro::kOr},
      {kXor, {}, Micro::kXor}};
  for (const Row& row : kTable) {
    if (row.fn == fn && lanes != DType::kInt64) return lanes == DType::kFloat32 ? row.floats : row.integers;
  }
  return std::nullopt;
}
// clang-format on

/// Works back from the result, so that dead instructions, and those that a fused operation covers, are left out.
class Translator {
 public:
  Translator(const Routines& routines, const Program& program, std::span<const DType> inputs)
      : routines_(routines),
        code_(program.code),
        inputs_(inputs),
        uses_(use_counts(program)),
        lines_(code_.size(), -1) {}

  std::optional<Microcode> run(DType output) && {
    const Instruction& last = code_.back();
    const bool store_rounds = last.code == Opcode::kCast && last.type == DType::kBFloat16 && output == last.type &&
                              !last.reports_overflow && is_float(code_[last.a].type);
    const int result = line_of(store_rounds ? last.a : static_cast<int>(code_.size()) - 1);
    if (!supported_ || !has_lane_type(output) || out_.lines.size() > Microcode::kMaxValues) return std::nullopt;
    out_.lines.resize(static_cast<std::size_t>(result) + 1);
    out_.store = conversion(routines_, lane_type(output), output);
    out_.store_converts = lane_type(output) != output;
    out_.splat = routines_.operation(Micro::kSplat);
    assign_registers();
    return std::move(out_);
  }

 private:
  using Line = Microcode::Line;

  int push(Line line, DType lanes) {
    line.lane_bytes = static_cast<int>(size_of(lanes));
    out_.widest_lane = std::max(out_.widest_lane, line.lane_bytes);
    out_.lines.push_back(line);
    return static_cast<int>(out_.lines.size()) - 1;
  }
  int emit(Operation operation, DType lanes, int a, int b = -1, int c = -1) {
    supported_ = supported_ && operation != nullptr;
    return push({.operation = operation, .a = a, .b = b < 0 ? a : b, .c = c < 0 ? a : c}, lanes);
  }
  int emit(Micro micro, int a, int b = -1, int c = -1) {
    return emit(routines_.operation(micro), DType::kFloat32, a, b, c);
  }

  int integer(Index value, DType lanes = DType::kInt32) {
    Microcode::Constant& constant = out_.constants.emplace_back();
    std::fill_n(constant.words, kMaxLanes, static_cast<std::int32_t>(value));
    if (lanes == DType::kInt64) std::memcpy(constant.words, &value, sizeof value);
    return push({.kind = Line::Kind::kConstant, .a = static_cast<int>(out_.constants.size()) - 1}, lanes);
  }
  int real(double value) { return integer(std::bit_cast<std::int32_t>(static_cast<float>(value))); }

  int line_of(int index) {
    if (lines_[index] < 0) lines_[index] = translate_instruction(code_[index]);
    return lines_[index];
  }

  int translate_instruction(const Instruction& step) {
    const DType lanes = lane_type(step.type);
    supported_ = supported_ && has_lane_type(step.type);
    if (step.code == Opcode::kInput) {
      const Operation load = conversion(routines_, inputs_[step.a], lanes);
      supported_ = supported_ && load != nullptr;
      return push({.kind = Line::Kind::kInput, .operation = load, .a = step.a, .converts = inputs_[step.a] != lanes},
                  lanes);
    }
    if (step.code == Opcode::kLiteral) return is_float(step.type) ? real(step.real) : integer(step.integer, lanes);
    if (step.code == Opcode::kUnary) return unary(step.unary, code_[step.a].type, line_of(step.a));
    if (step.code == Opcode::kCast && step.type == DType::kFloat32 && is_input_of_bytes(code_[step.a])) {
      return translate_instruction({.code = Opcode::kInput, .type = step.type, .a = code_[step.a].a});
    }
    if (step.code == Opcode::kCast) return cast(line_of(step.a), code_[step.a].type, step.type, step.reports_overflow);
    if (step.code == Opcode::kSaturate) {
      const int real = line_of(step.a);
      return saturate(step.reports_nan ? emit(Micro::kRefuseNan, real) : real, step.type);
    }
    if (step.code == Opcode::kWhere) {
      const Operation where = lanes == DType::kInt64 ? scalar_where64() : routines_.operation(Micro::kWhere);
      return emit(where, lanes, line_of(step.a), line_of(step.b), line_of(step.c));
    }
    if (step.type == DType::kFloat32) {
      if (const int line = fused(step.binary, step.a, step.b); line >= 0) return line;
      const bool commutes = step.binary != BinaryFn::kPow;
      if (const int line = commutes ? fused(step.binary, step.b, step.a) : -1; line >= 0) return line;
    }
    return binary(step.binary, code_[step.a].type, line_of(step.a), line_of(step.b));
  }

  bool is_input_of_bytes(const Instruction& step) const {
    return step.code == Opcode::kInput && is_8bit(step.type) && inputs_[step.a] == step.type;
  }
  bool is_number(int index) const { return code_[index].code == Opcode::kLiteral && !std::isnan(code_[index].real); }
  bool is_only_use(int index, BinaryFn fn) const {
    return uses_[index] == 1 && code_[index].code == Opcode::kBinary && code_[index].binary == fn;
  }
  bool is_only_use(int index, UnaryFn fn) const {
    return uses_[index] == 1 && code_[index].code == Opcode::kUnary && code_[index].unary == fn;
  }

  /// One cheaper operation for `fn(a, b)` on floats, or -1.
  int fused(BinaryFn fn, int a, int b) {
    const Instruction &left = code_[a], &right = code_[b];
    if (fn == BinaryFn::kAdd && is_only_use(a, BinaryFn::kMul)) {
      return emit(Micro::kMulAdd, line_of(left.a), line_of(left.b), line_of(b));
    }
    if (fn == BinaryFn::kMul && is_only_use(b, UnaryFn::kSigmoid)) {
      return emit(Micro::kMulSigmoid, line_of(a), line_of(right.a));
    }
    if (fn == BinaryFn::kMul && is_only_use(a, BinaryFn::kSub)) {
      return emit(Micro::kSubMul, line_of(left.a), line_of(left.b), line_of(b));
    }
    if (fn == BinaryFn::kAdd && is_only_use(a, UnaryFn::kRound) && is_only_use(left.a, BinaryFn::kMul)) {
      return emit(Micro::kMulRoundAdd, line_of(code_[left.a].a), line_of(code_[left.a].b), line_of(b));
    }
    if (!is_number(b)) return -1;
    if (fn == BinaryFn::kMin && is_only_use(a, BinaryFn::kMax) && is_number(left.b)) {
      return emit(Micro::kClamp, line_of(left.a), line_of(left.b), line_of(b));
    }
    if (fn == BinaryFn::kMin) return emit(Micro::kClamp, line_of(a), real(-HUGE_VAL), line_of(b));
    if (fn == BinaryFn::kMax) return emit(Micro::kClamp, line_of(a), line_of(b), real(HUGE_VAL));
    if (fn != BinaryFn::kPow || (right.real != 2 && right.real != 3)) return -1;
    const int square = emit(Micro::kMul, line_of(a));
    return right.real == 2 ? square : emit(Micro::kMul, square, line_of(a));
  }

  int unary(UnaryFn fn, DType type, int x) {
    const DType lanes = lane_type(type);
    if (is_float(type)) {
      if (fn == UnaryFn::kRelu) return emit(Micro::kClamp, x, real(0), real(HUGE_VAL));
      const std::optional<Micro> micro = vector_unary(fn);
      return micro ? emit(*micro, x) : emit(scalar_unary(fn), lanes, x);
    }
    if (fn == UnaryFn::kNot) {
      return wrapped(binary(BinaryFn::kXor, type, x, integer(type == DType::kBool ? 1 : -1, lanes)), type);
    }
    if (fn == UnaryFn::kRelu) return binary(BinaryFn::kMax, type, x, integer(0, lanes));
    if (fn == UnaryFn::kNeg) return binary(BinaryFn::kSub, type, integer(0, lanes), x);
    if (fn == UnaryFn::kAbs && is_signed(type)) return binary(BinaryFn::kMax, type, x, unary(UnaryFn::kNeg, type, x));
    return emit(nullptr, lanes, x);
  }

  int binary(BinaryFn fn, DType type, int x, int y) {
    const DType lanes = lane_type(type);
    const std::optional<Micro> micro = vector_binary(fn, lanes);
    const int result =
        micro ? emit(*micro, x, y) : emit(scalar_binary(fn, lanes), lane_type(result_type(fn, type)), x, y);
    const bool may_overflow =
        fn == BinaryFn::kAdd || fn == BinaryFn::kSub || fn == BinaryFn::kMul || fn == BinaryFn::kDiv;
    return may_overflow ? wrapped(result, type) : result;
  }

  int is_nonzero(int x, DType lanes) {
    return emit(Micro::kXor, binary(BinaryFn::kEqual, lanes, x, integer(0, lanes)), integer(1));
  }

  /// Brings 32-bit lanes into the range of a narrower integer type.
  int wrapped(int x, DType type) {
    if (is_float(type) || size_of(type) >= 4) return x;
    if (type == DType::kBool) return is_nonzero(x, DType::kInt32);
    const Index span = Index{1} << 8 * size_of(type);
    const int low_bits = emit(Micro::kAnd, x, integer(span - 1));
    if (!is_signed(type)) return low_bits;
    const int sign = integer(span / 2);
    return emit(Micro::kIntSub, emit(Micro::kXor, low_bits, sign), sign);
  }

  int cast(int x, DType from, DType to, bool reports_overflow = false) {
    const DType source = lane_type(from), target = lane_type(to);
    if (from == to) return x;
    if (to == DType::kBool) return is_nonzero(x, source);
    if (source == DType::kInt32 && target == DType::kFloat32) {
      x = emit(Micro::kIntToFloat, x);
    } else if (source != target) {
      x = emit(conversion(routines_, source, target), target, x);
    }
    if (is_half(to)) return emit(rounding_to(to, reports_overflow), target, x);
    if (is_float(to) || size_of(to) >= 4) return x;
    if (!is_float(from)) return from == DType::kBool ? x : wrapped(x, to);
    x = emit(Micro::kIntMax, x, integer(static_cast<Index>(lowest_of(to))));
    return emit(Micro::kIntMin, x, integer(static_cast<Index>(highest_of(to))));
  }

  int saturate(int x, DType to) {
    if (size_of(to) >= 4) return cast(emit(Micro::kRound, x), DType::kFloat32, to);
    return emit(Micro::kSaturate, x, real(lowest_of(to)), real(highest_of(to)));
  }

  void assign_registers() {
    std::vector<int> last_use(out_.lines.size(), 0);
    for (int i = 0; const Line& line : out_.lines) {
      if (line.kind == Line::Kind::kOperation) last_use[line.a] = last_use[line.b] = last_use[line.c] = i;
      ++i;
    }
    std::vector<int> busy_until;
    for (int i = 0; Line & line : out_.lines) {
      if (line.kind != Line::Kind::kConstant) {
        auto spare = std::find_if(busy_until.begin(), busy_until.end(), [&](int end) { return end < i; });
        if (spare == busy_until.end()) spare = busy_until.insert(spare, 0);
        *spare = last_use[i];
        line.block = static_cast<int>(spare - busy_until.begin());
      }
      ++i;
    }
    out_.registers = std::max(1, static_cast<int>(busy_until.size()));
  }

  const Routines& routines_;
  const std::vector<Instruction>& code_;
  std::span<const DType> inputs_;
  std::vector<int> uses_, lines_;
  Microcode out_;
  bool supported_ = true;
};

/// The input that a program returns unchanged, in whatever type, or -1.
int copied_input(const Program& program, std::span<const DType> inputs, DType output) {
  const Instruction* step = &program.code.back();
  if (step->code == Opcode::kCast && is_float(output)) step = &program.code[step->a];
  return step->code == Opcode::kInput && inputs[step->a] == output ? step->a : -1;
}

}  // namespace

bool may_fault(const Program& program) {
  return std::ranges::any_of(program.code, [](const Instruction& step) {
    const bool divides =
        step.binary == BinaryFn::kDiv || step.binary == BinaryFn::kMod || step.binary == BinaryFn::kRem;
    return step.reports_overflow || step.reports_nan ||
           (step.code == Opcode::kBinary && divides && !is_float(step.type));
  });
}

std::vector<int> use_counts(const Program& program) {
  std::vector<int> uses(program.code.size(), 0);
  for (const Instruction& step : program.code) {
    const int operands[] = {step.a, step.b, step.c};
    for (int i = 0; i < step.operand_count(); ++i) ++uses[operands[i]];
  }
  return uses;
}

std::optional<Microcode> translate(const Routines& routines, const Program& program, std::span<const DType> inputs,
                                   DType output) {
  if (const int input = copied_input(program, inputs, output); input >= 0) {
    Microcode copy;
    copy.lines = {{.kind = Microcode::Line::Kind::kInput, .a = input}};
    copy.store = conversion(routines, output, output);
    return copy;
  }
  if (program.code.size() > 4 * Microcode::kMaxValues) return std::nullopt;
  return Translator(routines, program, inputs).run(output);
}

}  // namespace kiln::cpu
