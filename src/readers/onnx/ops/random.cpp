// Random ops. Each node draws from a stream of its own.
#include <bit>

#include "readers/onnx/ops/common.hpp"

namespace kiln::onnx {
namespace {

/// In float32, or in float64 if that is `dtype`.
Value draw(Builder& b, const Call& c, Distribution distribution, DType dtype, const Shape& shape) {
  const bool repeatable = c.has("seed");
  const std::int64_t stream = repeatable ? std::bit_cast<std::int64_t>(c.real("seed")) : b.fresh_number();
  const TensorType type{dtype == DType::kFloat64 ? dtype : DType::kFloat32, shape};
  return b.add(op::Random{distribution, type}, {b.add(op::RandomState{stream, repeatable})});
}

template <Distribution distribution, bool is_like>
Value random_op(Builder& b, const Call& c) {
  const DType dtype = c.dtype("dtype", is_like ? c[0].dtype() : DType::kFloat32);
  if (!is_float(dtype)) refuse("it draws only floats, not {}", to_string(dtype));
  const Value x = draw(b, c, distribution, dtype, is_like ? c[0].shape() : to_shape(c.integers("shape")));
  if (distribution == Distribution::kNormal) return cast(b, affine(b, x, c.real("scale", 1), c.real("mean", 0)), dtype);
  return cast(b, affine(b, x, c.real("high", 1) - c.real("low", 0), c.real("low", 0)), dtype);
}

Value bernoulli_op(Builder& b, const Call& c) {
  const Value uniform = draw(b, c, Distribution::kUniform, c[0].dtype(), c[0].shape());
  return cast(b, less_than(b, uniform, cast(b, c[0], uniform.dtype())), c.dtype("dtype", c[0].dtype()));
}

/// The largest of the logits plus Gumbel noise. Unlike a search of running sums, it never picks a class of probability
/// 0.
Value multinomial_op(Builder& b, const Call& c) {
  const Value logits = c[0];
  expect_rank(logits, 2, "the input");
  const Shape shape{logits.dim(0), c.positive("sample_size", 1), logits.dim(1)};
  const Value uniform = maximum(b, draw(b, c, Distribution::kUniform, logits.dtype(), shape), 0x1p-60);
  const Value noise = unary(b, UnaryFn::kLog, unary(b, UnaryFn::kNeg, unary(b, UnaryFn::kLog, uniform)));
  const Value wide = cast(b, logits, noise.dtype());
  const Value centred = sub(b, wide, reduce(b, ReduceFn::kMax, wide, {1}, true));
  const Value chosen = b.add(op::ArgReduce{2}, {sub(b, unsqueeze(b, centred, {1}), noise)});
  return cast(b, squeeze(b, chosen, {2}), c.dtype("dtype", DType::kInt32));
}

}  // namespace

Rules random_rules() {
  return {
      {"RandomNormal", random_op<Distribution::kNormal, false>, "dtype mean scale seed shape"},
      {"RandomNormalLike", random_op<Distribution::kNormal, true>, "dtype mean scale seed"},
      {"RandomUniform", random_op<Distribution::kUniform, false>, "dtype high low seed shape"},
      {"RandomUniformLike", random_op<Distribution::kUniform, true>, "dtype high low seed"},
      {"Bernoulli", bernoulli_op, "dtype seed"},
      {"Multinomial", multinomial_op, "dtype sample_size seed"},
  };
}

}  // namespace kiln::onnx
