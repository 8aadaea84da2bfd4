#include "backends/cuda/ops/attention/constant_masks.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "backends/backend.hpp"
#include "support/numeric.hpp"

namespace kiln::cuda {
namespace {

/// Takes a row of a mask as runs of equal elements, in order.
class SpanFinder {
 public:
  explicit SpanFinder(double hiding) : hiding_(hiding) {}

  /// Whether the row may still have a span.
  bool take(double bias, std::int64_t first, std::int64_t end) {
    has_finite_ = has_finite_ || bias != -HUGE_VAL;
    if (bias != 0) return bias <= hiding_;
    if (end_ != 0 && end_ != first) return false;
    first_ = std::min(first_, first);
    end_ = end;
    return true;
  }

  /// Finite numbers hide a key only beside one that is seen.
  bool append_to(Ints& spans) const {
    spans.insert(spans.end(), {first_, end_});
    return end_ != 0 || !has_finite_;
  }

 private:
  double hiding_;
  std::int64_t first_ = std::numeric_limits<std::int32_t>::max(), end_ = 0;
  bool has_finite_ = false;
};

/// What a value can be over some keys. NaN stands for anything.
struct Interval {
  double low = NAN, high = NAN;

  bool is_point() const { return low == high; }
  bool is_known() const { return low <= high; }
};

Interval around(const Interval& a, const Interval& b) {
  return a.is_known() && b.is_known() ? Interval{std::min(a.low, b.low), std::max(a.high, b.high)} : Interval();
}

Interval truth(bool always, bool ever) { return {always ? 1.0 : 0.0, ever ? 1.0 : 0.0}; }

Interval of_binary(const Instruction& step, const Interval& a, const Interval& b) {
  const bool is_logical = step.type == DType::kBool;
  switch (step.binary) {
      // clang-format off
    case BinaryFn::kAdd: return {a.low + b.low, a.high + b.high};
    case BinaryFn::kSub: return {a.low - b.high, a.high - b.low};
    case BinaryFn::kMul: return a.is_point() && b.is_point() ? Interval{a.low * b.low, a.low * b.low} : Interval();
    case BinaryFn::kLess: return truth(a.high < b.low, a.low < b.high);
    case BinaryFn::kLessEqual: return truth(a.high <= b.low, a.low <= b.high);
    case BinaryFn::kEqual: return truth(a.is_point() && b.is_point() && a.low == b.low, a.low <= b.high && b.low <= a.high);
    case BinaryFn::kAnd: return is_logical ? Interval{std::min(a.low, b.low), std::min(a.high, b.high)} : Interval();
    case BinaryFn::kOr: return is_logical ? Interval{std::max(a.low, b.low), std::max(a.high, b.high)} : Interval();
    default: return {};
      // clang-format on
  }
}

Interval unrounded(const Instruction& step, std::span<const Interval> earlier, std::span<const Interval> inputs) {
  if (step.code == Opcode::kInput) return inputs[step.a];
  if (step.code == Opcode::kLiteral) {
    const double number = is_float(step.type) ? step.real : static_cast<double>(step.integer);
    return {number, number};
  }
  const Interval& a = earlier[step.a];
  if (!a.is_known()) return {};
  if (step.code == Opcode::kWhere) {
    return a.is_point() ? earlier[a.low != 0 ? step.b : step.c] : around(earlier[step.b], earlier[step.c]);
  }
  if (step.code == Opcode::kBinary)
    return earlier[step.b].is_known() ? of_binary(step, a, earlier[step.b]) : Interval();
  if (step.code == Opcode::kCast)
    return step.type == DType::kBool ? truth(a.low > 0 || a.high < 0, a.low != 0 || a.high != 0) : a;
  if (step.code != Opcode::kUnary) return {};
  if (step.unary == UnaryFn::kNot && step.type == DType::kBool) return {1 - a.high, 1 - a.low};
  if (step.unary == UnaryFn::kNeg) return {-a.high, -a.low};
  return step.unary == UnaryFn::kAbs ? Interval{std::max({a.low, -a.high, 0.0}), std::max(-a.low, a.high)} : Interval();
}

/// Integers that might wrap, or that a double might not hold, are unknown.
Interval in_type(const Interval& exact, DType type) {
  if (!exact.is_known()) return {};
  if (is_float(type)) return {round_to(type, exact.low), round_to(type, exact.high)};
  const bool fits = exact.low >= std::max(lowest_of(type), -0x1p31) && exact.high <= std::min(highest_of(type), 0x1p31);
  return fits ? Interval{std::trunc(exact.low), std::trunc(exact.high)} : Interval();
}

bool is_fixed(const Operand& window) {
  return window.buffer.constant() && !window.buffer.is_weight() && is_static(window.strides) &&
         window.offset.is_constant();
}

std::int64_t row_start(const Operand& window, std::int64_t batch, std::int64_t query) {
  return window.offset.value() + batch * window.strides[0].value() + query * window.strides[2].value();
}

/// Finds a row's runs by halving its keys until the program has one result for all of a half. A row then costs the
/// logarithm of its length, where computing the whole mask would slow every load by seconds.
class ComputedMask {
 public:
  ComputedMask(const Program& program, std::vector<Operand> operands, std::int64_t keys)
      : program_(program),
        operands_(std::move(operands)),
        keys_(keys),
        inputs_(operands_.size()),
        results_(program.code.size()) {
    for (const Operand& operand : operands_) elements_.push_back(operand.buffer.constant()->to_doubles());
    halves_.resize(4 * static_cast<std::size_t>(keys));
    bound(1, 0, keys);
  }

  bool read_row(std::int64_t batch, std::int64_t query, SpanFinder& finder) {
    constexpr int kMostHalves = 256;
    for (std::size_t i = 0; i < operands_.size(); ++i) {
      inputs_[i].low = inputs_[i].high = elements_[i][row_start(operands_[i], batch, query)];
    }
    halves_left_ = kMostHalves;
    return read(1, 0, keys_, finder);
  }

 private:
  void bound(std::size_t half, std::int64_t first, std::int64_t end) {
    if (end - first > 1) bound(2 * half, first, (first + end) / 2), bound(2 * half + 1, (first + end) / 2, end);
    for (std::size_t i = 0; i < operands_.size(); ++i) {
      const double own = elements_[i][row_start(operands_[i], 0, 0) + first * operands_[i].strides[3].value()];
      halves_[half].push_back(end - first > 1 ? around(halves_[2 * half][i], halves_[2 * half + 1][i])
                                              : Interval{own, own});
    }
  }

  bool read(std::size_t half, std::int64_t first, std::int64_t end, SpanFinder& finder) {
    for (std::size_t i = 0; i < operands_.size(); ++i) {
      if (operands_[i].strides[3] != 0) inputs_[i] = halves_[half][i];
    }
    for (std::size_t i = 0; i < results_.size(); ++i) {
      results_[i] = in_type(unrounded(program_.code[i], results_, inputs_), program_.code[i].type);
    }
    if (results_.back().is_point()) return finder.take(results_.back().low, first, end);
    const std::int64_t middle = (first + end) / 2;
    return end - first > 1 && --halves_left_ > 0 && read(2 * half, first, middle, finder) &&
           read(2 * half + 1, middle, end, finder);
  }

  const Program& program_;
  std::vector<Operand> operands_;
  std::int64_t keys_;
  std::vector<std::vector<double>> elements_;
  std::vector<std::vector<Interval>> halves_;  ///< A binary tree over the keys, of each operand's range.
  std::vector<Interval> inputs_, results_;
  int halves_left_ = 0;
};

/// The operands of the node that computes a mask, in the shape of the scores, if ComputedMask takes them.
std::optional<std::vector<Operand>> fixed_operands(const BiasPlace& mask) {
  const auto places = is_elementwise(mask.window.buffer.node().op) ? operand_places(mask) : std::nullopt;
  if (!places) return std::nullopt;
  std::vector<Operand> operands;
  for (const BiasPlace& place : *places) {
    Operand& operand =
        operands.emplace_back(Operand{place.window.buffer, place.window.offset, mask.window.shape, Shape(4)});
    for (const Digit& digit : place.digits) {
      if (digit.size != operand.shape[digit.axis]) return std::nullopt;
      operand.strides[digit.axis] = digit.stride;
    }
    if (!is_fixed(operand) || (operand.strides[3] != 0 && place.digits.size() > 1)) return std::nullopt;
  }
  return operands;
}

std::optional<Tensor> spans_of_rows(const Shape& rows, double hiding, auto read_row) {
  Ints spans;
  for (std::int64_t row = 0; row < product(rows).value(); ++row) {
    SpanFinder finder(hiding);
    if (!read_row(row / rows[1].value(), row % rows[1].value(), finder) || !finder.append_to(spans))
      return std::nullopt;
  }
  return Tensor::from_ints(DType::kInt32, {std::ssize(spans)}, spans);
}

}  // namespace

double hiding_bias(const Node& attention) {
  // No FP32 weight is left of a score that far below the highest. Sums of wider operands are about to overflow at the
  // other figure, which the lowest float passes.
  constexpr double kVanishing = 200, kWidest = 3e38;
  const op::Attention& settings = *attention.op.as<op::Attention>();
  if (settings.causal) return -HUGE_VAL;  // That may hide all the keys with no bias.
  const Value q = attention.inputs[0];
  const double product = std::pow(highest_of(q.dtype()), 2) * static_cast<double>(q.dim(3).value());
  const double score = settings.softcap > 0 ? settings.softcap : product * std::abs(settings.scale);
  return -std::min(2 * score + kVanishing, kWidest);
}

Shape mask_rows(const Operand& mask) {
  return {mask.strides[0] == 0 ? Dim(1) : mask.shape[0], mask.strides[2] == 0 ? Dim(1) : mask.shape[2]};
}

std::optional<Tensor> constant_spans(const Node& attention) {
  const BiasPlace mask = place_of_bias(attention);
  const double hiding = hiding_bias(attention);
  const Operand& window = mask.window;
  const Shape rows = mask_rows(window);
  if (!is_static(rows) || !window.shape[3].is_constant()) return std::nullopt;
  const std::int64_t keys = window.shape[3].value();
  if (is_fixed(window)) {
    const Tensor data = window.buffer.constant()->cast(DType::kFloat32);
    return spans_of_rows(rows, hiding, [&](std::int64_t batch, std::int64_t query, SpanFinder& finder) {
      const float* row = data.view().as<float>() + row_start(window, batch, query);
      for (std::int64_t first = 0, end = 1, stride = window.strides[3].value(); first < keys; first = end++) {
        while (end < keys && row[end * stride] == row[first * stride]) ++end;
        if (!finder.take(row[first * stride], first, end)) return false;
      }
      return true;
    });
  }
  std::optional<std::vector<Operand>> operands = fixed_operands(mask);
  if (!operands) return std::nullopt;
  const Program program = elementwise_work(window.buffer.node())[0].program;
  ComputedMask computed(program, std::move(*operands), keys);
  return spans_of_rows(rows, hiding, std::bind_front(&ComputedMask::read_row, &computed));
}

}  // namespace kiln::cuda
