#include "backends/cuda/jit/codegen.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "passes/match.hpp"
#include "support/format.hpp"
#include "support/numeric.hpp"

namespace kiln::cuda {
namespace {

/// In the order of DType.
constexpr std::array<std::string_view, 13> kDeviceTypes = {"f32", "f16", "bf16", "f64", "i8",  "i16", "i32",
                                                           "i64", "u8",  "u16",  "u32", "u64", "bool"};

/// Whether an instruction can turn a last-bit difference in its operand into a step in its result.
bool is_discontinuous(const Instruction& step) {
  using enum BinaryFn;
  switch (step.code) {
    case Opcode::kUnary:
      return step.unary == UnaryFn::kFloor || step.unary == UnaryFn::kCeil || step.unary == UnaryFn::kRound ||
             step.unary == UnaryFn::kSign;
    case Opcode::kBinary:
      return step.binary == kMod || step.binary == kRem || step.binary == kEqual || step.binary == kLess ||
             step.binary == kLessEqual;
    case Opcode::kCast:
      return !is_float(step.type) || is_fp8(step.type);
    default:
      return step.code == Opcode::kSaturate;
  }
}

std::string unary_source(UnaryFn fn, DType type, const std::string& x, bool quick) {
  using enum UnaryFn;
  const auto call = [&](std::string_view function) { return format("{}({})", function, x); };
  switch (fn) {
      // clang-format off
    case kAbs: return call("fn_abs");
    case kNeg: return call("fn_neg");
    case kSign: return call("fn_sign");
    case kFloor: return is_float(type) ? call("floor") : x;
    case kCeil: return is_float(type) ? call("ceil") : x;
    case kRound: return is_float(type) ? call("rint") : x;
    case kRelu: return format("fn_max({}, {}(0))", x, device_type(type));
    case kNot: return (type == DType::kBool ? "!" : "~") + x;
    case kIsNan: return format("{0} != {0}", x);
    case kIsInf: return is_float(type) ? call("isinf") : "false";
    default: break;
      // clang-format on
  }
  if (!is_float(type)) {
    return format("convert<{}>({})", device_type(type), unary_source(fn, DType::kFloat64, call("f64"), false));
  }
  constexpr std::array<std::string_view, 20> kFromSqrt = {
      "sqrt", "1 / ", "exp",  "log",  "erf",   "sin",   "cos",   "tan",        "asin",        "acos",
      "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "fn_sigmoid", "fn_softplus", ""};
  static_assert(static_cast<int>(kRelu) - static_cast<int>(kSqrt) + 1 == kFromSqrt.size());
  if (fn == kGelu) return call(quick ? "quick_gelu" : "fn_gelu");
  if (fn == kGeluTanh) return call(quick ? "quick_gelu_tanh" : "fn_gelu_tanh");
  if (quick && fn == kSigmoid) return call("quick_sigmoid");
  return call(kFromSqrt.at(static_cast<std::size_t>(fn) - static_cast<std::size_t>(kSqrt)));
}

std::string binary_source(BinaryFn fn, const std::string& a, const std::string& b, bool quick) {
  constexpr std::array<std::string_view, 17> kSpellings = {
      "fn_add", "fn_sub", "fn_mul", "fn_div", "fn_pow", "fn_min", "fn_max",        "fn_mod",        "fn_rem",
      "==",     "<",      "<=",     "&",      "|",      "^",      "fn_shift_left", "fn_shift_right"};
  static_assert(static_cast<int>(BinaryFn::kShiftRight) + 1 == kSpellings.size());
  const std::string_view name = quick && fn == BinaryFn::kDiv ? "__fdividef" : kSpellings[static_cast<std::size_t>(fn)];
  return name.size() <= 2 ? format("{} {} {}", a, name, b) : format("{}({}, {})", name, a, b);
}

/// By its bits, which also covers infinities and NaN.
std::string literal_source(const Instruction& step) {
  if (!is_float(step.type)) return format("{}ull", static_cast<std::uint64_t>(step.integer));
  if (step.type == DType::kFloat64)
    return format("__longlong_as_double({}ull)", std::bit_cast<std::uint64_t>(step.real));
  return format("__uint_as_float({}u)", std::bit_cast<std::uint32_t>(static_cast<float>(step.real)));
}

}  // namespace

bool has_device_type(DType dtype) { return static_cast<std::size_t>(dtype) < kDeviceTypes.size(); }

bool has_device_types(const Program& program) {
  return std::all_of(program.code.begin(), program.code.end(),
                     [](const Instruction& step) { return has_device_type(step.type) || is_fp8(step.type); });
}

std::string_view device_type(DType dtype) {
  if (is_fp8(dtype)) return "e4m3";
  if (!has_device_type(dtype)) fail("GPU kernels have no type {}", to_string(dtype));
  return kDeviceTypes[static_cast<std::size_t>(dtype)];
}

std::string device_function(std::string_view name, const Program& program, std::span<const DType> inputs) {
  const DType result = program.result_type();
  const bool narrow =
      is_half(result) || is_fp8(result) || (program.code.back().code == Opcode::kSaturate && size_of(result) == 1);
  // A quotient that is exactly an integer or a tie must stay one wherever something rounds or compares it.
  const bool quick_division = narrow && std::none_of(program.code.begin(), program.code.end(), is_discontinuous);

  std::vector<std::string> parameters = {"Faults& faults"};
  for (const DType input : inputs) {
    parameters.push_back(format("{} x{}", device_type(compute_type(input)), parameters.size() - 1));
  }
  std::string text = format("DEV {} {}({}) {{\n", device_type(compute_type(result)), name, join(parameters));
  for (std::size_t index = 0; index < program.code.size(); ++index) {
    const Instruction& step = program.code[index];
    const std::string a = format("v{}", step.a), b = format("v{}", step.b);
    const DType operand = step.operand_count() > 0 ? program.code[static_cast<std::size_t>(step.a)].type : step.type;
    const bool single = compute_type(operand) == DType::kFloat32;
    const std::string_view type = device_type(step.type);
    std::string value;
    switch (step.code) {
        // clang-format off
      case Opcode::kInput: value = format("x{}", step.a); break;
      case Opcode::kLiteral: value = literal_source(step); break;
      case Opcode::kUnary: value = unary_source(step.unary, operand, a, narrow && single); break;
      case Opcode::kBinary: value = binary_source(step.binary, a, b, quick_division && single); break;
      case Opcode::kWhere: value = format("{} ? {} : v{}", a, b, step.c); break;
      case Opcode::kSaturate: value = format("saturate<{}>({})", type, a); break;
      // clang-format on
      case Opcode::kCast:
        const bool left_to_store =
            index + 1 == program.code.size() && (is_half(step.type) || is_fp8(step.type)) && single;
        value = left_to_store ? a : format("widen(convert<{}>({}))", type, a);
    }
    if (step.reports_overflow) text += format("  faults.note_rounding<{}>(f32({}));\n", type, a);
    if (step.reports_nan) text += format("  faults.note({0} != {0}, Fault::kRoundedNan);\n", a);
    if (divides_integers(step)) text += format("  faults.note({} == 0, Fault::kDivision);\n", b);
    text += format("  const auto v{} = {}({});\n", index, device_type(compute_type(step.type)), value);
  }
  return text + format("  return v{};\n}}\n", program.code.size() - 1);
}

}  // namespace kiln::cuda
