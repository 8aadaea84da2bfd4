// Matrix products.
#include "ir/limits.hpp"
#include "readers/einsum.hpp"
#include "readers/onnx/ops/common.hpp"

namespace kiln::onnx {
namespace {

/// input [M, K], weights [G, K, N], group indices [M, k], bias [G, N] -> [M, k, N]
Value grouped_matmul_op(Builder& b, const Call& c) {
  expect_rank(c[0], 2, "the input");
  expect_rank(c[1], 3, "the weights");
  expect_rank(c[2], 2, "the group indices");
  const Value rows = unsqueeze(b, widen(b, c[0]), {1, 2});
  const Value sums = b.add(op::MatMul{c.flag("transB")}, {rows, widen(b, gather(b, c[1], c[2], 0))});
  const Value bias = c.optional(3) ? widen(b, gather(b, c[3], c[2], 0)) : Value();
  return cast(b, add_optional(b, squeeze(b, sums, {2}), bias), c[0].dtype());
}

/// Gaussian elimination with row exchanges, written out one column at a time.
Value determinant_op(Builder& b, const Call& c) {
  constexpr std::int64_t kLargestMatrix = 128;
  expect_rank(c[0], 2, kMaxRank, "the input");
  const std::int64_t size = b.unify(c[0].dim(-1), c[0].dim(-2), "the matrices must be square").value();
  if (size > kLargestMatrix) refuse_form(format("matrices of more than {} rows are not supported", kLargestMatrix));
  Value rest = widen(b, c[0]);
  const int rows = rest.rank() - 2;
  Value result = full(b, rest.dtype(), joined(sizes_between(rest, 0, rows), {1, 1}), 1);
  for (std::int64_t left = size; left > 0; --left) {
    const Value best = b.add(op::ArgReduce{rows}, {unary(b, UnaryFn::kAbs, narrow(b, rest, -1, 0, 1))});
    const Value is_best = equal_to(b, best, counting(b, left, 0, 2));
    const Value row = reduce(b, ReduceFn::kSum, keep_where(b, is_best, rest, 0), {rows}, true);
    const Value pivot = narrow(b, row, -1, 0, 1);
    result = mul(b, result, where(b, equal_to(b, best, 0.0), pivot, unary(b, UnaryFn::kNeg, pivot)));
    const Value others = narrow(b, where(b, is_best, narrow(b, rest, rows, 0, 1), rest), rows, 1, left - 1);
    const Value divisor = where(b, equal_to(b, pivot, 0.0), scalar(b, pivot.dtype(), 1), pivot);
    rest = narrow(b, sub(b, others, mul(b, divide(b, narrow(b, others, -1, 0, 1), divisor), row)), -1, 1, left - 1);
  }
  return cast(b, squeeze(b, result, {-2, -1}), c[0].dtype());
}

}  // namespace

Value gemm(Builder& b, const Call& c, Value x, Value y, Value bias) {
  expect_rank(x, 1, kMaxRank, "A");
  expect_rank(y, 2, "B");
  const bool is_vector = x.rank() == 1;
  x = is_vector ? unsqueeze(b, x, {0}) : c.flag("transA") ? move_axis(b, x, -1, -2) : x;
  Value sums = b.add(op::MatMul{c.flag("transB")}, {x, y});
  if (is_vector) sums = squeeze(b, sums, {0});
  const double alpha = c.real("alpha", 1), beta = c.real("beta", 1);
  const DType dtype = sums.dtype();
  if (!is_float(dtype) && (alpha != 1 || beta != 1)) sums = cast(b, sums, DType::kFloat64);
  const Value offset = bias && beta != 0 ? affine(b, cast(b, bias, sums.dtype()), beta) : Value();
  return cast(b, add_optional(b, affine(b, sums, alpha), offset), dtype);
}

Rules product_rules() {
  return {
      {"MatMul", [](Builder& b, const Call& c) { return matmul(b, c[0], c[1]); }},
      {"Gemm", [](Builder& b, const Call& c) { return gemm(b, c, c[0], c[1], c.optional(2)); },
       "alpha beta transA transB broadcast"},
      {"Det", determinant_op},
      {"Einsum", [](Builder& b, const Call& c) { return einsum(b, c.text("equation"), c.tensors()); }, "equation"},
      {"GroupedMatMul", grouped_matmul_op, "transB"},
  };
}

}  // namespace kiln::onnx
