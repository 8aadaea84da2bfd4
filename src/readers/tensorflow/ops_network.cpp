// Products, reductions and normalisation.
#include "readers/einsum.hpp"
#include "readers/tensorflow/call.hpp"

namespace kiln::tensorflow {
namespace {

Value convert_mat_mul(Call& c) {
  const DType result = c.def.dtype("Tout", c.in(0).dtype());
  Value a = cast(c.b, c.in(0), result);
  if (c.def.flag("transpose_a") || c.def.flag("adj_x")) a = move_axis(c.b, a, -1, -2);
  return c.b.add(op::MatMul{c.def.flag("transpose_b") || c.def.flag("adj_y")}, {a, cast(c.b, c.in(1), result)});
}

Value convert_reduce(Call& c) {
  const Value x = c.in(0);
  const Ints axes = c.ints(1);
  if (axes.empty()) return x;
  return reduce(c.b, static_cast<ReduceFn>(c.variant), x, normalize_axes(axes, x.rank()), c.def.flag("keep_dims"));
}

constexpr OpRule reduce_rule(std::string_view op, ReduceFn fn) { return {op, convert_reduce, static_cast<int>(fn)}; }

Value convert_euclidean_norm(Call& c) {
  c.inputs[0] = mul(c.b, c.in(0), c.in(0));
  return unary(c.b, UnaryFn::kSqrt, convert_reduce(c));
}

Value convert_l2_loss(Call& c) {
  return mul(c.b, reduce(c.b, ReduceFn::kSum, mul(c.b, c.in(0), c.in(0)), axis_range(0, c.in(0).rank()), false), 0.5);
}

Value convert_cumulate(Call& c) {
  const int axis = normalize_axis(c.integer(1), c.in(0).rank());
  return c.b.add(op::Cumulate{static_cast<ReduceFn>(c.variant), axis, c.def.flag("exclusive"), c.def.flag("reverse")},
                 {c.in(0)});
}

bool is_filled_with(Value x, double number) { return (x.as<op::Expand>() ? x.input(0) : x).scalar() == number; }

/// Keras 2 writes layer normalisation as a batch norm of [1, rows, width, 1], with ones and zeros for its parameters.
/// This normalises the last axes of what was reshaped so instead; none if it is not that.
Value as_layer_norm(Call& c, Value x, double epsilon) {
  if (!c.channels_first() || x.dim(0) != Dim(1) || !x.as<op::Reshape>()) return {};
  if (!is_filled_with(c.in(1), 1) || !is_filled_with(c.in(2), 0)) return {};
  const Value source = x.input(0);
  for (int first = source.rank() - 1; first >= 0; --first) {
    if (product(std::span(source.shape()).subspan(first)) != product(std::span(x.shape()).subspan(2))) continue;
    return reshape(c.b, c.b.add(op::Norm{axis_range(first, source.rank()), epsilon}, {source}), x.shape());
  }
  return {};
}

Value convert_batch_norm(Call& c) {
  // The statistics are float32 even where x is narrower.
  const Value x = cast(c.b, c.in(0), c.in(1).dtype());
  const int channel = normalize_axis(c.channels_first() ? 1 : -1, x.rank());
  const double epsilon = c.def.real("epsilon", 1e-4F);
  if (!c.def.flag("is_training", true)) {
    return cast(c.b, batch_norm(c.b, x, channel, c.in(1), c.in(2), c.in(3), c.in(4), epsilon), c.in(0).dtype());
  }
  // The batch's own statistics.
  Ints axes = axis_range(0, x.rank());
  axes.erase(axes.begin() + channel);
  const Value scale = along_axis(c.b, c.in(1), channel, x.rank()), offset = along_axis(c.b, c.in(2), channel, x.rank());
  const Value rows = as_layer_norm(c, x, epsilon);
  const Value y = cast(c.b, rows ? rows : c.b.add(op::Norm{axes, epsilon}, {x, scale, offset}), c.in(0).dtype());
  if (c.def.real("exponential_avg_factor", 1) != 1) return y;
  const Value mean = reduce(c.b, ReduceFn::kMean, x, axes, true), centred = sub(c.b, x, mean);
  Dim count = 1;
  for (const std::int64_t axis : axes) count = count * x.dim(axis);
  const Value variance = divide(c.b, reduce(c.b, ReduceFn::kSum, mul(c.b, centred, centred), axes, false),
                                cast(c.b, dim_scalar(c.b, max(count - 1, 1)), x.dtype()));
  return c.several({y, squeeze(c.b, mean, axes), variance});
}

Value convert_global_normalization(Call& c) {
  const Value gamma = c.def.flag("scale_after_normalization") ? c.in(4) : Value();
  return batch_norm(c.b, c.in(0), -1, gamma, c.in(3), c.in(1), c.in(2), c.def.real("variance_epsilon"));
}

Value convert_lrn(Call& c) {
  const std::int64_t radius = c.def.integer("depth_radius", 5);
  return local_response_norm(c.b, c.in(0), -1, radius, radius, c.def.real("bias", 1), c.def.real("alpha", 1),
                             c.def.real("beta", 0.5F));
}

constexpr std::string_view kBatchNormOutputs = "y, batch_mean, batch_variance";

constexpr OpRule kNetworkRules[] = {
    reduce_rule("All", ReduceFn::kMin),
    reduce_rule("Any", ReduceFn::kMax),
    {"BatchMatMul", convert_mat_mul},
    {"BatchMatMulV2", convert_mat_mul},
    {"BatchMatMulV3", convert_mat_mul},
    {"BatchNormWithGlobalNormalization", convert_global_normalization},
    {"Cumprod", convert_cumulate, static_cast<int>(ReduceFn::kProd)},
    {"Cumsum", convert_cumulate, static_cast<int>(ReduceFn::kSum)},
    {"Einsum", [](Call& c) { return einsum(c.b, c.def.text("equation"), c.inputs, true); }},
    {"EuclideanNorm", convert_euclidean_norm, static_cast<int>(ReduceFn::kSum)},
    {"FusedBatchNorm", convert_batch_norm, 0, kBatchNormOutputs},
    {"FusedBatchNormV2", convert_batch_norm, 0, kBatchNormOutputs},
    {"FusedBatchNormV3", convert_batch_norm, 0, kBatchNormOutputs},
    {"L2Loss", convert_l2_loss},
    {"LRN", convert_lrn},
    {"LogSoftmax", [](Call& c) { return softmax(c.b, c.in(0), -1, true); }},
    {"MatMul", convert_mat_mul},
    reduce_rule("Max", ReduceFn::kMax),
    reduce_rule("Mean", ReduceFn::kMean),
    reduce_rule("Min", ReduceFn::kMin),
    reduce_rule("Prod", ReduceFn::kProd),
    {"Softmax", [](Call& c) { return softmax(c.b, c.in(0), -1); }},
    reduce_rule("Sum", ReduceFn::kSum),
};

}  // namespace

std::span<const OpRule> network_rules() { return kNetworkRules; }

}  // namespace kiln::tensorflow
