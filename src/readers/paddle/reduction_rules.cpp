// Reductions, rankings and products.
#include "readers/einsum.hpp"
#include "readers/paddle/rules.hpp"

namespace kiln::paddle {
namespace {

constexpr const char* kKeepDims = "keepdim|keep_dim|keepdims";

Ints reduced_axes(const Call& c) {
  return axes_or_all(c[0], c.flag("reduce_all|asvector") ? Ints() : c.fixed(1, "axis|dim"));
}

template <ReduceFn kFn>
Value reduce_rule(Builder& b, const Call& c) {
  const DType own = c[0].dtype();
  const bool counts = kFn == ReduceFn::kSum && (own == DType::kBool || own == DType::kInt32);
  const Value x = cast(b, c[0], dtype_attribute(c, counts ? DType::kInt64 : own));
  return reduce(b, kFn, x, reduced_axes(c), c.flag(kKeepDims));
}

template <ReduceFn kFn>
Value truth_rule(Builder& b, const Call& c) {
  return reduce(b, kFn, cast(b, c[0], DType::kBool), reduced_axes(c), c.flag(kKeepDims));
}

Value log_sum_exp_rule(Builder& b, const Call& c) {
  const Ints axes = reduced_axes(c);
  const Value result = log_sum_exp(b, c[0], axes);
  return c.flag(kKeepDims) ? result : squeeze(b, result, axes);
}

Value flattened_if_asked(Builder& b, const Call& c) {
  return c.flag("flatten") || c[0].rank() == 0 ? reshape_inferred(b, c[0], {-1}) : c[0];
}

int working_axis(const Call& c, Value x) {
  return c.flag("flatten") ? 0 : normalize_axis(c.fixed(1, "axis|dim", -1), x.rank());
}

Value arg_extreme_rule(Builder& b, const Call& c) {
  const Value x = flattened_if_asked(b, c);
  const int axis = working_axis(c, x);
  const Value index =
      cast(b, b.add(op::ArgReduce{axis, c.type().ends_with("max")}, {x}), dtype_attribute(c, DType::kInt64));
  if (!c.flag(kKeepDims)) return squeeze(b, index, {axis});
  return c.flag("flatten") ? reshape(b, index, Shape(c[0].rank(), 1)) : index;
}

template <ReduceFn kFn>
Value cumulate_rule(Builder& b, const Call& c) {
  const Value x = flattened_if_asked(b, c);
  return b.add(op::Cumulate{kFn, working_axis(c, x), c.flag("exclusive"), c.flag("reverse")}, {x});
}

Values top_k_rule(Builder& b, const Call& c) {
  const int axis = normalize_axis(c.integer("axis", -1), c[0].rank());
  if (c.type() == "argsort") return b.add_multi(op::TopK{axis, c[0].dim(axis), c.flag("descending")}, {c[0]});
  const Shape k = c.sizes(1, "k");
  return b.add_multi(op::TopK{axis, k.empty() ? 1 : k[0], c.flag("largest", true)}, {c[0]});
}

Value matmul_rule(Builder& b, const Call& c) {
  const Value y = product_of_matrices(b, c[0], c[1], c.flag("transpose_x|trans_x|transpose_X"),
                                      c.flag("transpose_y|trans_y|transpose_Y"));
  return affine(b, y, c.real("alpha", 1));
}

/// Each operand's leading axes become its rows.
Value flattening_matmul_rule(Builder& b, const Call& c) {
  const int x_rows = normalize_axis(c.integer("x_num_col_dims|in_num_col_dims", 1), c[0].rank());
  const int y_rows = normalize_axis(c.integer("y_num_col_dims", 1), c[1].rank());
  const Value x = replace_axes(b, c[0], x_rows, c[0].rank(), {product(sizes_between(c[0], x_rows, c[0].rank()))});
  const Value y = matmul(b, x, flatten(b, c[1], y_rows));
  return replace_axes(b, y, x_rows, x_rows + 1, sizes_between(c[1], y_rows, c[1].rank()));
}

Value addmm_rule(Builder& b, const Call& c) {
  const Value products = affine(b, matmul(b, c[1], c[2]), c.real("alpha|Alpha", 1));
  return add(b, products, affine(b, c[0], c.real("beta|Beta", 1)));
}

}  // namespace

std::vector<Rule> reduction_rules() {
  using enum ReduceFn;
  using B = Builder&;
  using C = const Call&;
  return {
      {"sum|reduce_sum", reduce_rule<kSum>, "X dim"},
      {"mean|reduce_mean", reduce_rule<kMean>, "X dim"},
      {"prod|reduce_prod", reduce_rule<kProd>, "X dim"},
      {"max|amax|reduce_max|reduce_amax", reduce_rule<kMax>, "X dim"},
      {"min|amin|reduce_min|reduce_amin", reduce_rule<kMin>, "X dim"},
      {"all|reduce_all", truth_rule<kMin>},
      {"any|reduce_any", truth_rule<kMax>},
      {"logsumexp", log_sum_exp_rule},
      {"p_norm|frobenius_norm",
       [](B b, C c) { return vector_norm(b, c[0], reduced_axes(c), c.real("porder", 2), 0, c.flag(kKeepDims)); }},
      {"norm",
       [](B b, C c) {
         return divide(b, c[0], vector_norm(b, c[0], {c.integer("axis")}, 2, c.real("epsilon", 1e-10), true));
       }},
      {"argmax|argmin|arg_max|arg_min", arg_extreme_rule, "X axis"},
      {"cumsum", cumulate_rule<kSum>, "X axis"},
      {"cumprod", cumulate_rule<kProd>},
      {"topk|top_k|top_k_v2|argsort", top_k_rule, "X K > Out Indices"},
      {"matmul|matmul_v2|bmm", matmul_rule, "X Y"},
      {"mul|matmul_with_flatten", flattening_matmul_rule, "X Y"},
      {"linear_v2",
       [](B b, C c) { return add(b, product_of_matrices(b, c[0], c[1], false, c.flag("transpose_weight")), c[2]); }},
      {"addmm", addmm_rule, "Input X Y"},
      {"dot", [](B b, C c) { return reduce(b, kSum, mul(b, c[0], c[1]), {-1}, false); }, "X Y"},
      {"einsum", [](B b, C c) { return einsum(b, c.text("equation"), c.all()); }, "Operands"},
  };
}

}  // namespace kiln::paddle
