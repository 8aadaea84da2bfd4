#include "backends/cpu/epilogue.hpp"

#include <algorithm>
#include <cmath>

namespace kiln::cpu {
namespace {

/// The one instruction that loads input 0, or -1.
int sums_instruction(const Program& program) {
  int found = -1;
  for (int i = 0; i < std::ssize(program.code); ++i) {
    if (program.code[i].code != Opcode::kInput || program.code[i].a != 0) continue;
    if (found >= 0) return -1;
    found = i;
  }
  return found;
}

}  // namespace

/// Follows the sums through a program for as long as each instruction is the next thing that a Head can do.
class Epilogue::Matcher {
 public:
  Matcher(Epilogue& epilogue, const Program& program, int sums, const Grid& grid, std::span<const DType> inputs)
      : head_(epilogue.head_),
        sources_(epilogue.sources_),
        code_(program.code),
        uses_(use_counts(program)),
        grid_(grid),
        inputs_(inputs),
        at_(sums) {}

  /// Returns the last instruction that the head covers.
  int run(Reach reach) {
    if (inputs_[0] == DType::kInt32 && !take_scales()) return at_;
    for (int i = 0; i < 2 && has_rows(input_of(partner(BinaryFn::kAdd))); ++i) {
      sources_.addends[i] = take_input(BinaryFn::kAdd);
      head_.strides[i] = grid_.stride(tensor(sources_.addends[i])) / 4;
    }
    const int summed = at_;
    if (reach == Reach::kBFloats) take_narrow_residual();
    if (reach != Reach::kFloats && at_ == summed) {
      take_round_trip();
      if (is_one_row(input_of(partner(BinaryFn::kAdd)))) sources_.late_bias = take_input(BinaryFn::kAdd);
      take_residual();
    }
    const bool has_bytes = at_ != summed && sources_.narrow_residual == 0;
    while (take_bound()) at_ = reader();
    if (reach == Reach::kBFloats && !has_bytes) take_narrowing();
    if (reach != Reach::kFloats && sources_.narrow_residual == 0) take_quantization();
    return at_;
  }

 private:
  static std::size_t tensor(int input) { return static_cast<std::size_t>(input) + 1; }
  bool is(int index, Opcode code) const { return index >= 0 && code_[index].code == code; }
  bool is(int index, BinaryFn fn) const { return is(index, Opcode::kBinary) && code_[index].binary == fn; }
  bool is(int index, UnaryFn fn) const { return is(index, Opcode::kUnary) && code_[index].unary == fn; }

  /// The one instruction that reads the current value, or -1.
  int reader() const {
    for (int i = at_ + 1; uses_[at_] == 1 && i < std::ssize(code_); ++i) {
      const Instruction& step = code_[i];
      const int count = step.operand_count();
      if ((count > 0 && step.a == at_) || (count > 1 && step.b == at_) || (count > 2 && step.c == at_)) return i;
    }
    return -1;
  }
  /// The reader's other operand if it is `fn`, or -1.
  int partner(BinaryFn fn) const {
    const int next = reader();
    return !is(next, fn) ? -1 : code_[next].a == at_ ? code_[next].b : code_[next].a;
  }
  /// The input that an instruction loads unconverted, or 0.
  int input_of(int index) const {
    return is(index, Opcode::kInput) && inputs_[code_[index].a] == code_[index].type ? code_[index].a : 0;
  }
  int take_input(BinaryFn fn) {
    const int input = input_of(partner(fn));
    at_ = reader();
    return input;
  }

  bool has_rows(int input) const {
    return input != 0 && grid_.is_even(tensor(input)) && grid_.step(tensor(input)) == bytes_of(inputs_[input]);
  }
  bool is_one_row(int input) const { return has_rows(input) && grid_.stride(tensor(input)) == 0; }
  bool is_one_number(int input) const {
    return input != 0 && grid_.is_even(tensor(input)) && grid_.stride(tensor(input)) == 0 &&
           grid_.step(tensor(input)) == 0;
  }
  bool is_factors(int input) const { return is_one_row(input) || is_one_number(input); }

  bool take_scales() {
    if (is_one_row(input_of(partner(BinaryFn::kAdd)))) sources_.offsets = take_input(BinaryFn::kAdd);
    const int integers = at_, cast = reader();
    if (!is(cast, Opcode::kCast) || code_[cast].type != DType::kFloat32) return false;
    at_ = cast;
    if (!is_factors(input_of(partner(BinaryFn::kMul)))) {
      at_ = integers;
      return false;
    }
    sources_.scales = take_input(BinaryFn::kMul);
    head_.scales.varies = is_one_row(sources_.scales);
    return true;
  }

  Encoding encoding_of(const EncodingSources& sources, DType type) const {
    return {.scales = {.varies = is_one_row(sources.scales)}, .is_signed = type == DType::kInt8};
  }

  /// Moves on to the bytes that the current value is quantised to. If it is not, the position is left undefined.
  bool follow_to_bytes(EncodingSources& sources, Encoding& encoding) {
    if (!is_factors(input_of(partner(BinaryFn::kMul)))) return false;
    sources.scales = take_input(BinaryFn::kMul);
    const bool rounds = is(reader(), UnaryFn::kRound);
    if (rounds) at_ = reader();
    if (is_one_number(input_of(partner(BinaryFn::kAdd)))) sources.zero = take_input(BinaryFn::kAdd);
    at_ = reader();
    if (!is(at_, Opcode::kSaturate) || !is_8bit(code_[at_].type)) return false;
    encoding = encoding_of(sources, code_[at_].type);
    encoding.rounds_first = rounds;
    head_.refuses_nan = head_.refuses_nan || code_[at_].reports_nan;
    return true;
  }

  bool follow_from_bytes(EncodingSources& sources, Encoding& encoding) {
    const DType type = code_[at_].type;
    at_ = reader();
    if (!is(at_, Opcode::kCast) || code_[at_].type != DType::kFloat32) return false;
    if (is_one_number(input_of(partner(BinaryFn::kSub))) && code_[reader()].a == at_)
      sources.zero = take_input(BinaryFn::kSub);
    if (!is_factors(input_of(partner(BinaryFn::kMul)))) return false;
    sources.scales = take_input(BinaryFn::kMul);
    encoding = encoding_of(sources, type);
    return true;
  }

  void take_round_trip() {
    const int start = at_;
    if (follow_to_bytes(sources_.to_bytes, head_.to_bytes) && follow_from_bytes(sources_.from_bytes, head_.from_bytes))
      return;
    sources_.to_bytes = sources_.from_bytes = {};
    at_ = start;
  }

  void take_residual() {
    const int product = partner(BinaryFn::kAdd);
    if (!is(product, BinaryFn::kMul)) return;
    const int scales = input_of(code_[product].b), steps = code_[product].a;
    const bool has_zero = is(steps, BinaryFn::kSub);
    const int zero = has_zero ? input_of(code_[steps].b) : 0, cast = has_zero ? code_[steps].a : steps;
    const int bytes = is(cast, Opcode::kCast) ? input_of(code_[cast].a) : 0;
    if (!has_rows(bytes) || !is_8bit(inputs_[bytes]) || !is_factors(scales) || (has_zero && !is_one_number(zero)))
      return;
    sources_.residual_bytes = bytes;
    sources_.residual = {scales, zero};
    head_.residual = {.stride = grid_.stride(tensor(bytes)),
                      .encoding = encoding_of(sources_.residual, inputs_[bytes])};
    at_ = reader();
  }

  void take_narrow_residual() {
    const int other = partner(BinaryFn::kAdd);
    if (!is(other, Opcode::kInput) || inputs_[code_[other].a] != DType::kBFloat16 || !has_rows(code_[other].a)) return;
    sources_.narrow_residual = code_[other].a;
    head_.narrow_residual.stride = grid_.stride(tensor(sources_.narrow_residual));
    at_ = reader();
  }

  /// Only as the program's end, with an output of even, dense rows.
  void take_narrowing() {
    const int cast = reader();
    if (cast + 1 != std::ssize(code_) || !is(cast, Opcode::kCast) || code_[cast].type != DType::kBFloat16) return;
    if (code_[cast].reports_overflow || !grid_.is_even(0) || grid_.step(0) != 2) return;
    sources_.narrows = true;
    head_.narrow_result.stride = grid_.stride(0);
    at_ = cast;
  }

  bool take_bound() {
    const auto literal = [&](int index) {
      return is(index, Opcode::kLiteral) ? static_cast<float>(code_[index].real) : NAN;
    };
    const float low = is(reader(), UnaryFn::kRelu) ? 0 : literal(partner(BinaryFn::kMax));
    const float high = literal(partner(BinaryFn::kMin));
    if (low <= head_.high) head_.low = std::max(head_.low, low);
    if (high >= head_.low) head_.high = std::min(head_.high, high);
    return low <= head_.high || high >= head_.low;
  }

  /// Only as the program's end, with an output of even, dense rows.
  void take_quantization() {
    if (!grid_.is_even(0) || grid_.step(0) != 1) return;
    head_.result.stride = grid_.stride(0);
    const int start = at_;
    if (follow_to_bytes(sources_.result, head_.result.encoding) && at_ + 1 == std::ssize(code_)) return;
    sources_.result = {};
    at_ = start;
  }

  Head& head_;
  Sources& sources_;
  const std::vector<Instruction>& code_;
  std::vector<int> uses_;
  const Grid& grid_;
  std::span<const DType> inputs_;
  int at_;
};

Epilogue::Epilogue(const Routines& routines, const Program& program, DType sums, std::span<const TensorView> inputs,
                   const TensorView& output, Reach reach) {
  std::vector<TensorView> operands(inputs.begin(), inputs.end());
  operands[0] = dense_view(sums, {});
  std::vector<DType> dtypes = dtypes_of(operands);
  Grid grid = operand_grid(operands, output, false);
  holds_sums_ = size_of(output.dtype) == 4 && grid.is_even(0) && (grid.step(0) == 4 || grid.cols() == 1);

  head_.low = -HUGE_VALF;
  head_.high = HUGE_VALF;
  Program tail = program.empty() ? Program::cast(sums, output.dtype) : program;
  int covered = sums_instruction(tail);
  if (covered >= 0) {
    covered = Matcher(*this, tail, covered, grid, dtypes).run(reach);
    dtypes[0] = tail.code[covered].type;
    tail.code[covered] = {.code = Opcode::kInput, .type = dtypes[0]};
  }
  has_tail_ = covered != std::ssize(tail.code) - 1;
  tail_ = Pointwise(routines, tail, dtypes, output.dtype, std::move(grid));
}

Head Epilogue::head(const Addresses& addresses) const {
  const Sources& from = sources_;
  const Encoding& to = head_.result.encoding;
  Head head = head_;
  const bool has_only_bias = from.offsets == 0 && from.addends[0] != 0 && head.strides[0] == 0 &&
                             from.addends[1] == 0 && from.to_bytes.scales == 0 && from.late_bias == 0 &&
                             from.residual_bytes == 0;
  if (has_only_bias && head.low <= 0 && head.high > 0 && from.result.scales != 0 && from.result.zero == 0 &&
      !to.is_signed) {
    const std::span scales(addresses.inputs[from.result.scales].as<float>(),
                           to.scales.varies ? tail_.grid().cols() : 1);
    head.is_plain = std::ranges::all_of(scales, [](float scale) { return scale > 0; });
  }
  return head;
}

void Epilogue::place_head(Head& head, const Addresses& addresses, Index row, Index col) const {
  const auto floats = [&](int input) { return input != 0 ? addresses.inputs[input].as<float>() : nullptr; };
  const auto place = [&](Factors& factors, int input) { factors.values = floats(input) + (factors.varies ? col : 0); };
  if (sources_.offsets != 0) head.offsets = addresses.inputs[sources_.offsets].as<std::int32_t>() + col;
  if (sources_.scales != 0) place(head.scales, sources_.scales);
  for (int i = 0; i < 2 && sources_.addends[i] != 0; ++i) {
    head.addends[i] = floats(sources_.addends[i]) + row * head.strides[i] + col;
  }
  const auto place_encoding = [&](Encoding& encoding, const EncodingSources& sources) {
    place(encoding.scales, sources.scales);
    encoding.zero = floats(sources.zero);
  };
  if (sources_.to_bytes.scales != 0) {
    place_encoding(head.to_bytes, sources_.to_bytes);
    place_encoding(head.from_bytes, sources_.from_bytes);
  }
  if (sources_.late_bias != 0) head.late_bias = floats(sources_.late_bias) + col;
  if (sources_.residual_bytes != 0) {
    head.residual.data = address(addresses.inputs[sources_.residual_bytes]) + row * head.residual.stride + col;
    place_encoding(head.residual.encoding, sources_.residual);
  }
  if (sources_.narrow_residual != 0) {
    head.narrow_residual.data =
        address(addresses.inputs[sources_.narrow_residual]) + row * head.narrow_residual.stride + 2 * col;
  }
  if (sources_.narrows) head.narrow_result.data = addresses.output + row * head.narrow_result.stride + 2 * col;
  if (sources_.result.scales != 0) {
    head.result.data = addresses.output + row * head.result.stride + col;
    place_encoding(head.result.encoding, sources_.result);
  }
}

}  // namespace kiln::cpu
