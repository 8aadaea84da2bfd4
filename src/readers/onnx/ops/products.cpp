// Matrix products.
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
  const Value offset = bias && beta != 0 ? scaled(b, cast(b, bias, sums.dtype()), beta) : Value();
  return cast(b, add_optional(b, scaled(b, sums, alpha), offset), dtype);
}

Rules product_rules() {
  return {
      {"MatMul", [](Builder& b, const Call& c) { return matmul(b, c[0], c[1]); }},
      {"Gemm", [](Builder& b, const Call& c) { return gemm(b, c, c[0], c[1], c.optional(2)); },
       "alpha beta transA transB broadcast"},
      {"Einsum", [](Builder& b, const Call& c) { return einsum(b, c.text("equation"), c.tensors()); }, "equation"},
      {"GroupedMatMul", grouped_matmul_op, "transB"},
  };
}

}  // namespace kiln::onnx
