#include "export/onnx_programs.hpp"

#include <algorithm>
#include <cmath>

#include "support/format.hpp"
#include "support/numeric.hpp"

namespace kiln::onnx {
namespace {

/// Sums and clamps lose nothing that matters in 16 bits, and other runtimes fuse them only if no Cast is between.
bool can_stay_narrow(const Program& program, const std::vector<ProgramInput>& inputs) {
  const DType narrow = program.result_type();
  const auto fits = [&](const ProgramInput& input) {
    if (input.dtype == narrow) return true;
    const std::vector<double> values = input.constant ? input.constant->to_doubles() : std::vector<double>{NAN};
    return std::all_of(values.begin(), values.end(), [&](double v) { return std::abs(v) <= highest_of(narrow); });
  };
  const auto is_tame = [&](const Instruction& step) {
    const bool joins = step.binary == BinaryFn::kAdd || step.binary == BinaryFn::kMin || step.binary == BinaryFn::kMax;
    return step.type == DType::kFloat32 &&
           (step.code == Opcode::kInput ||
            (step.code == Opcode::kLiteral && std::abs(step.real) <= highest_of(narrow)) ||
            (step.code == Opcode::kUnary && step.unary == UnaryFn::kRelu) || (step.code == Opcode::kBinary && joins));
  };
  return is_half(narrow) && std::all_of(program.code.begin(), program.code.end() - 1, is_tame) &&
         std::all_of(inputs.begin(), inputs.end(), fits);
}

class ProgramText {
 public:
  ProgramText(GraphText& text, const Program& program, const std::vector<ProgramInput>& inputs)
      : text_(text), code_(program.code), inputs_(inputs) {
    if (!can_stay_narrow(program, inputs)) return;
    for (Instruction& step : code_) step.type = program.result_type();
  }

  WrittenProgram write() {
    for (const Instruction& step : code_) {
      const std::optional<Affine> affine = affine_of(step);
      // Until its scale is applied, such a value is a whole number, and must be exact.
      const bool usable =
          affine && (affine->factor == 1 || (step.code == Opcode::kBinary && step.binary == BinaryFn::kMul));
      names_.push_back(usable ? written(*affine) : instruction(step));
      affines_.push_back(affine);
    }
    return {names_.back(), last_steps()};
  }

 private:
  /// real * factor + offset, where `real` is the result of a DQ node.
  struct Affine {
    std::string real;
    double factor = 1, offset = 0;
  };

  std::optional<Affine> affine_of(const Instruction& step) const {
    if (step.type != DType::kFloat32) return std::nullopt;
    // An FP8 input is widened as it is read, and an integer by a Cast.
    if (const Instruction& read = step.code == Opcode::kCast ? code_[step.a] : step; read.code == Opcode::kInput) {
      const ProgramInput& input = inputs_[read.a];
      if (input.steps) return Affine{input.steps->real, 1 / input.steps->step, shift_of(input.dtype)};
    }
    if (step.code != Opcode::kBinary || !affines_[step.a]) return std::nullopt;
    const auto& [real, factor, offset] = *affines_[step.a];
    const std::optional<double> number = one_number(code_[step.b]);
    if (number && step.binary == BinaryFn::kSub) return Affine{real, factor, offset - *number};
    if (number && step.binary == BinaryFn::kMul) return Affine{real, factor * *number, offset * *number};
    return std::nullopt;
  }

  std::string written(const Affine& affine) {
    const bool same_step = std::abs(affine.factor - 1) < 3e-7;
    return plus(
        same_step ? affine.real : text_.node("Mul", {affine.real, text_.number(DType::kFloat32, affine.factor)}),
        affine.offset);
  }

  std::string plus(const std::string& x, double offset) {
    return offset == 0 ? x : text_.node("Add", {x, text_.number(DType::kFloat32, offset)});
  }

  /// The number by which instruction `at` adds or multiplies, if it does. `at` then moves to its other operand.
  std::optional<double> peel(int& at, BinaryFn fn) const {
    const Instruction& step = code_[at];
    const std::optional<double> number =
        step.code == Opcode::kBinary && step.binary == fn ? one_number(code_[step.b]) : std::nullopt;
    if (!number || (fn == BinaryFn::kMul && !(*number > 1e-20 && *number < 1e20))) return std::nullopt;
    at = step.a;
    return number;
  }

  std::optional<Steps> last_steps() {
    const Instruction& last = code_.back();
    if (!is_quantizing(last)) return std::nullopt;
    int at = last.a;
    const bool is_whole = is_8bit(last.type);
    const double zero = is_whole ? peel(at, BinaryFn::kAdd).value_or(0) : 0;
    const bool rounds = is_whole && code_[at].code == Opcode::kUnary && code_[at].unary == UnaryFn::kRound;
    if (rounds && zero == std::round(zero)) at = code_[at].a;
    const double step = static_cast<float>(1 / peel(at, BinaryFn::kMul).value_or(1));
    const std::string real = text_.cast(names_[at], code_[at].type, DType::kFloat32);
    return Steps{text_.quantize_pair(plus(real, (zero - shift_of(last.type)) * step), step, last.type), step};
  }

  std::string instruction(const Instruction& step) {
    switch (step.code) {
      case Opcode::kInput:
        return text_.cast(inputs_[step.a].name, inputs_[step.a].dtype, step.type);
      case Opcode::kLiteral:
        return is_float(step.type) ? text_.number(step.type, step.real)
                                   : text_.constant(Tensor::from_ints(step.type, {}, {step.integer}));
      case Opcode::kUnary:
        return unary(step.unary, names_[step.a], code_[step.a].type);
      case Opcode::kBinary:
        return binary(step.binary, names_[step.a], names_[step.b], code_[step.a].type);
      case Opcode::kWhere: {
        const DType type = step.type == DType::kBool ? DType::kInt32 : step.type;  // Runtimes lack Where on bools.
        const auto choice = [&](int at) { return text_.cast(names_[at], step.type, type); };
        return text_.cast(text_.node("Where", {names_[step.a], choice(step.b), choice(step.c)}), type, step.type);
      }
      case Opcode::kCast:
        return text_.cast(names_[step.a], code_[step.a].type, step.type);
      default:
        return saturate(step);
    }
  }

  std::string unary(UnaryFn fn, const std::string& x, DType type) {
    if (fn == UnaryFn::kGeluTanh) return text_.node("Gelu", {x}, {{"approximate", "tanh"}});
    if (fn == UnaryFn::kIsNan) return text_.node("IsNaN", {x});
    if (fn == UnaryFn::kNot && type != DType::kBool) return text_.node("BitwiseNot", {x});
    if (fn == UnaryFn::kRelu && !is_float(type)) return text_.node("Max", {x, text_.number(type, 0)});
    return text_.node(std::string(to_string(fn)).c_str(), {x});
  }

  std::string binary(BinaryFn fn, const std::string& x, const std::string& y, DType type) {
    using enum BinaryFn;
    const bool logical = type == DType::kBool;
    if (logical && (fn == kMin || fn == kMax)) return text_.node(fn == kMin ? "And" : "Or", {x, y});
    if (fn == kAnd || fn == kOr || fn == kXor)
      return text_.node(format("{}{}", logical ? "" : "Bitwise", to_string(fn)).c_str(), {x, y});
    if (fn == kShiftLeft || fn == kShiftRight) {
      if (is_signed(type)) refuse("ONNX opset 21 shifts only unsigned integers");
      return text_.node("BitShift", {x, y}, {{"direction", fn == kShiftLeft ? "LEFT" : "RIGHT"}});
    }
    if (fn == kRem) return text_.node("Mod", {x, y}, {{"fmod", 1}});
    if (fn == kMod && is_float(type)) {
      const std::string rest = binary(kRem, x, y, type), zero = text_.number(type, 0);
      const std::string opposed = text_.node("Less", {text_.node("Mul", {rest, text_.node("Sign", {y})}), zero});
      return text_.node("Where", {opposed, text_.node("Add", {rest, y}), rest});
    }
    return text_.node(fn == kLessEqual ? "LessOrEqual" : std::string(to_string(fn)).c_str(), {x, y});
  }

  std::optional<double> one_number(const Instruction& step) const {
    if (step.code == Opcode::kLiteral) return step.real;
    const Tensor* constant = step.code == Opcode::kInput ? inputs_[step.a].constant : nullptr;
    return constant && constant->shape().empty() ? std::optional(constant->to_doubles()[0]) : std::nullopt;
  }

  std::string saturate(const Instruction& step) {
    const Instruction& source = code_[step.a];
    if (size_of(step.type) > 2) {
      const std::string whole = text_.node("Round", {text_.cast(names_[step.a], source.type, DType::kFloat64)});
      const std::string above = text_.node("Max", {whole, text_.number(DType::kFloat64, lowest_of(step.type))});
      const std::string within = text_.node("Min", {above, text_.number(DType::kFloat64, highest_of(step.type))});
      return text_.cast(within, DType::kFloat64, step.type);
    }
    const std::string real = text_.cast(names_[step.a], source.type, DType::kFloat32);
    return text_.node("QuantizeLinear", {real, text_.number(DType::kFloat32, 1), text_.number(step.type, 0)});
  }

  GraphText& text_;
  std::vector<Instruction> code_;
  const std::vector<ProgramInput>& inputs_;
  Tensors names_;
  std::vector<std::optional<Affine>> affines_;
};

}  // namespace

WrittenProgram write_program(GraphText& text, const Program& program, const std::vector<ProgramInput>& inputs) {
  return ProgramText(text, program, inputs).write();
}

}  // namespace kiln::onnx
