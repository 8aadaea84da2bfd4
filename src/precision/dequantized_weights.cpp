#include "precision/dequantized_weights.hpp"

#include <algorithm>
#include <map>

#include "ir/packed_weights.hpp"
#include "passes/axes.hpp"
#include "passes/match.hpp"
#include "support/numeric.hpp"

namespace kiln {
namespace {

/// Each row is one block, whose length the kernels want to be a multiple of this.
constexpr std::int64_t kRowMultiple = 32;

/// `row_axis` is the one that the reader does not sum over.
bool can_stay_packed(Value weights, int row_axis) {
  if (!weights.as<op::Dequantize>() || weights.rank() != 2 || !is_8bit(weights.input(0).dtype())) return false;
  const std::vector<Value>& parts = weights.node().inputs;
  if (!std::ranges::all_of(parts, [](Value part) { return part.constant() != nullptr; })) return false;
  if (parts[0].shape() != weights.shape() || compute_type(weights.dtype()) != DType::kFloat32) return false;
  const auto goes_by_row = [&](Value part) { return padded_shape(part.shape(), 2)[1 - row_axis] == 1; };
  return weights.dim(row_axis) != 0 && weights.dim(1 - row_axis).value() >= kRowMultiple && goes_by_row(parts[1]) &&
         goes_by_row(parts[2]);
}

/// Bytes from 0 up, whose differences are those of the integers.
Value unsigned_codes(Builder& b, Value integers) {
  if (integers.dtype() == DType::kUInt8) return integers;
  return fold_binary(b, BinaryFn::kXor, fold_cast(b, integers, DType::kUInt8), scalar(b, DType::kUInt8, 128));
}

Value packed_rows(Rewriter& rewriter, Value weights, int row_axis) {
  Builder& b = rewriter.builder();
  Builder own = b.nested();  // So that the steps between do not outlive this call.
  const std::int64_t depth = weights.dim(1 - row_axis).value(), block = round_up(depth, kRowMultiple);
  Value codes = unsigned_codes(own, copy_constant(own, weights.input(0)));
  if (row_axis == 1) codes = own.fold(op::Transpose{{1, 0}}, {codes})[0];
  if (block != depth) {
    const op::Pad pad{PadMode::kConstant, {0, 0}, {0, block - depth}};
    codes = own.fold(pad, {codes, scalar(own, DType::kUInt8, 0)})[0];
  }
  const auto column = [&](Value part) {
    return b.fold(op::Expand{{weights.dim(row_axis), 1}}, {fold_reshape(b, part, {product(part.shape()), 1})})[0];
  };
  const Value scales = column(rewriter[weights.input(1)]),
              zeros = column(unsigned_codes(b, rewriter[weights.input(2)]));
  return b.add(op::Unpack{8, block, depth, weights.dtype()}, {copy_constant(b, codes), scales, zeros});
}

}  // namespace

Graph pack_dequantized_weights(const Graph& graph, const PassContext& context) {
  std::map<std::pair<std::size_t, int>, Value> made;
  return rewrite(graph, context.evaluator, [&](Rewriter& rewriter, const Node& node) -> Replacement {
    const bool multiplies = node.op.is<op::MatMul>();
    if (!multiplies && !matrix_read_by_rows(node)) return {};
    const std::size_t operand = multiplies ? 1 : 0;
    const Value weights = node.inputs[operand];
    const int row_axis = matrix_read_by_rows(node) ? 0 : 1;
    if (!can_stay_packed(weights, row_axis)) return {};
    Value& packed = made[{weights.id(), row_axis}];
    if (!packed) packed = packed_rows(rewriter, weights, row_axis);
    std::vector<Value> operands = rewriter.operands(node);
    operands[operand] = packed;
    const Op op = multiplies ? op::MatMul{true, *epilogue_of(node.op)} : node.op;
    return {rewriter.builder().add(op, operands)};
  });
}

}  // namespace kiln
