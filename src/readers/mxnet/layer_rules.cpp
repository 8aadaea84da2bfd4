// Neural-network layers.
#include <cmath>
#include <utility>

#include "readers/mxnet/rules.hpp"

namespace kiln::mxnet {
namespace {

bool is_channels_last(const Call& c) { return c.text("layout").ends_with('C'); }

Window window_attributes(const Call& c) {
  expect_rank(c[0], 3, 5);
  const int axes = c[0].rank() - 2;
  const Shape pads = to_shape(c.per_axis("pad", axes, 0));
  return {c.per_axis("stride", axes, 1), c.per_axis("dilate", axes, 1), pads, pads};
}

Value bias_of(const Call& c, bool none_by_default) { return c.flag("no_bias", none_by_default) ? Value() : c[2]; }

Value convolution_rule(Builder& b, const Call& c) {
  const bool last = is_channels_last(c);
  const op::Conv conv{window_attributes(c), c.integer("num_group", 1)};
  const Value y = b.add(conv, {image_last(b, c[0], last), image_last(b, c[1], last)});
  return add_bias(b, image_back(b, y, last), bias_of(c, false), last);
}

Value deconvolution_rule(Builder& b, const Call& c) {
  if (is_channels_last(c)) unsupported("a channels-last layout");
  Window window = window_attributes(c);
  const int axes = c[0].rank() - 2;
  const Ints extra = c.per_axis("adj", axes, 0), target = c.per_axis("target_shape", axes, 0);
  for (int i = 0; i < axes; ++i) {
    if (target[i] > 0) {
      const Dim excess =
          (c[0].dim(i + 2) - 1) * window.strides[i] + (c[1].dim(i + 2) - 1) * window.dilations[i] + 1 - target[i];
      window.pads_begin[i] = ceil_div(excess, 2);
      window.pads_end[i] = excess - window.pads_begin[i];
    } else {
      window.pads_end[i] = window.pads_end[i] - extra[i];
    }
  }
  const Value y = deconvolve(b, to_channels_last(b, c[0]), c[1], window, c.integer("num_group", 1));
  return add_bias(b, to_channels_first(b, y), bias_of(c, true), false);
}

Value pool_windows(Builder& b, const Call& c, Value source, const std::string& kind) {
  const bool last = is_channels_last(c);
  Value x = image_last(b, source, last);
  const int axes = x.rank() - 2;
  op::Pool pool{kind == "max" ? PoolFn::kMax : PoolFn::kAverage, c.per_axis("kernel", axes, 0), window_attributes(c),
                Shape(axes), c.flag("count_include_pad", true)};
  enum Convention { kValid, kFull, kSame };
  const int convention = c.choice("pooling_convention", "valid|full|same");
  if (convention == kFull) pool.overhang = ceil_overhang(pool.window, x, pool.kernel, false);
  for (int i = 0; i < axes && convention == kSame; ++i) {
    const Dim padded = x.dim(i + 1) + 2 * pool.window.pads_begin[i], stride = pool.window.strides[i];
    pool.overhang[i] = max((ceil_div(padded, stride) - 1) * stride + pool.kernel[i] - padded, 0);
  }
  if (c.type() == "Pooling_v1") {
    // It pads with zeros, and an average divides by the whole window.
    const Shape pads = joined(joined({0}, std::exchange(pool.window.pads_begin, Shape(axes))), {0});
    x = b.add(op::Pad{PadMode::kConstant, pads, pads}, {x, scalar(b, x.dtype(), 0)});
    pool.window.pads_end = Shape(axes);
    if (kind == "avg") count_overhang(pool);
  }
  if (kind != "sum") return image_back(b, b.add(pool, {x}), last);
  // A sum is the average over whole windows, times their size.
  count_overhang(pool);
  return image_back(b, mul(b, b.add(pool, {x}), static_cast<double>(element_count(pool.kernel))), last);
}

Value pooling_rule(Builder& b, const Call& c) {
  const auto pool = [&](Value x, const std::string& kind) {
    if (!c.flag("global_pool")) return pool_windows(b, c, x, kind);
    const ReduceFn fn = kind == "max" ? ReduceFn::kMax : kind == "avg" ? ReduceFn::kMean : ReduceFn::kSum;
    return reduce(b, fn, x, spatial_axes(x, is_channels_last(c)), true);
  };
  const std::string kind = c.text("pool_type", "max");
  if (is_one_of(kind, "max|avg|sum")) return pool(c[0], kind);
  if (kind != "lp") unsupported(format("pool_type '{}'", kind));
  const double order = c.real("p_value");
  const Value sum = pool(binary(b, BinaryFn::kPow, c[0], order), "sum");
  return order == 3 ? cube_root(b, sum) : binary(b, BinaryFn::kPow, sum, 1 / order);
}

Value fully_connected_rule(Builder& b, const Call& c) {
  const Value x = c.flag("flatten", true) || c[0].rank() == 1 ? flatten(b, c[0], 1) : c[0];
  return add_bias(b, b.add(op::MatMul{true}, {x, c[1]}), bias_of(c, false), true);
}

Value batch_norm_rule(Builder& b, const Call& c) {
  const Value gamma = c.flag("fix_gamma", true) ? Value() : c[1];
  const Value y = batch_norm(b, c[0], c.integer("axis", 1), gamma, c[2], c[3], c[4], c.real("eps", 1e-3));
  return c.type().ends_with("WithReLU") ? unary(b, UnaryFn::kRelu, y) : y;
}

Value layer_norm_rule(Builder& b, const Call& c) {
  const int rank = c[0].rank(), axis = normalize_axis(c.integer("axis", -1), rank);
  return b.add(op::Norm{{axis}, c.real("eps", 1e-5)},
               {c[0], along_axis(b, c[1], axis, rank), along_axis(b, c[2], axis, rank)});
}

// Before 2.0, gamma and beta have one value a group.
Value group_norm_rule(Builder& b, const Call& c) {
  const Dim groups = c.integer("num_groups", 1);
  const auto per_channel = [&](Value v) {
    return v.dim(0) == c[0].dim(1) ? v : tile(b, unsqueeze(b, v, {1}), {1, floor_div(c[0].dim(1), groups)});
  };
  const Value scale = per_channel(c[1]);
  return group_norm(b, c[0], groups, scale, per_channel(c[2]), c.real("eps", 1e-5));
}

Value l2_normalization_rule(Builder& b, const Call& c) {
  const std::string mode = c.text("mode", "instance");
  const Ints axes = mode == "channel" ? Ints{1} : axis_range(mode == "spatial" ? 2 : 1, c[0].rank());
  return divide(b, c[0], vector_norm(b, c[0], axes, 2, c.real("eps", 1e-10), true));
}

Value lrn_rule(Builder& b, const Call& c) {
  const std::int64_t size = c.integer("nsize");
  return local_response_norm(b, c[0], 1, size / 2, size / 2, c.real("knorm", 2),
                             c.real("alpha", 1e-4) / static_cast<double>(size), c.real("beta", 0.75));
}

Value softmax_rule(Builder& b, const Call& c) {
  const int axis = normalize_axis(c.integer("axis", -1), c[0].rank());
  const double factor = (c.type() == "softmin" ? -1 : 1) / c.real("temperature", 1);
  const Value x = affine(b, cast(b, c[0], dtype_attribute(c, c[0].dtype())), factor);
  if (!c.flag("use_length")) return softmax(b, x, axis, c.type() == "log_softmax");
  const Value lengths = unsqueeze(b, cast(b, c[1], DType::kInt64), {axis});
  const Value counts = less_than(b, counting(b, x.dim(axis), axis, x.rank()), lengths);
  return keep_where(b, counts, softmax(b, keep_where(b, counts, x, -INFINITY), axis), 0);
}

Value softmax_layer_rule(Builder& b, const Call& c) {
  if (c.flag("multi_output") || c.text("mode") == "channel") return softmax(b, c[0], 1);
  if (c.flag("preserve_shape") || c.type() == "SoftmaxActivation") return softmax(b, c[0], -1);
  return reshape(b, softmax(b, flatten(b, c[0], 1), 1), c[0].shape());
}

Value dropout_rule(Builder& /*b*/, const Call& c) {
  if (c.text("mode") == "always" && c.real("p", 0.5) > 0) unsupported("mode 'always', which is random at inference,");
  return c[0];
}

Value upsampling_rule(Builder& b, const Call& c) {
  const std::int64_t scale = c.integer("scale");
  expect_rank(c[0], 4, 4);
  if (c.text("sample_type") == "bilinear") {
    const Shape pads(2, scale / 2);
    const Window window{{scale, scale}, {1, 1}, pads, pads};
    return to_channels_first(b, deconvolve(b, to_channels_last(b, c[0]), c[1], window, c[1].dim(0).value()));
  }
  const op::Resize how{{c[0].dim(2) * scale, c[0].dim(3) * scale},
                       {},
                       Interpolation::kNearest,
                       ResizeCoordinates::kAsymmetric,
                       NearestRounding::kFloor};
  Values parts = c.all();
  for (Value& part : parts) part = resize_image(b, part, how, false);
  return c.text("multi_input_mode") == "sum" ? sum_of(b, parts) : concat(b, parts, 1);
}

Value bilinear_resize_rule(Builder& b, const Call& c) {
  const std::string mode = c.text("mode", "size");
  if (!is_one_of(mode, "size|like")) unsupported(format("mode '{}'", mode));
  if (c.has("scale_width") && !c.has("scale_height")) unsupported("scale_width without scale_height");
  const auto size = [&](int axis, const char* fixed, const char* scale) -> Dim {
    if (mode == "like") return c[1].dim(axis);
    return c.has(scale) ? scaled_size(c[0].dim(axis), c.real(scale)) : c.integer(fixed, 1);
  };
  const auto coordinates =
      c.flag("align_corners", true) ? ResizeCoordinates::kAlignCorners : ResizeCoordinates::kPytorchHalfPixel;
  return resize_image(b, c[0],
                      {{size(2, "height", "scale_height"), size(3, "width", "scale_width|scale_height")},
                       {},
                       Interpolation::kLinear,
                       coordinates},
                      false);
}

Value crop_rule(Builder& b, const Call& c) {
  const Ints sizes = c.per_axis("h_w", 2, 0), offsets = c.per_axis("offset", 2, 0);
  Value x = c[0];
  for (int axis = 2; axis < 4; ++axis) {
    const Dim size = c.optional(1) ? c[1].dim(axis) : sizes[axis - 2];
    x = narrow(b, x, axis, c.flag("center_crop") ? floor_div(x.dim(axis) - size, 2) : offsets[axis - 2], size);
  }
  return x;
}

Value pad_rule(Builder& b, const Call& c) {
  const auto mode = static_cast<PadMode>(c.choice("mode", "constant|edge|reflect"));
  return pad_axes(b, c[0], to_shape(c.integers("pad_width")), mode,
                  scalar(b, c[0].dtype(), c.real("constant_value", 0)));
}

Value affine_points(Builder& b, const Call& c, Value theta) {
  if (c.text("transform_type") != "affine") unsupported(format("transform_type '{}'", c.text("transform_type")));
  return affine_grid(b, reshape(b, theta, {theta.dim(0), 2, 3}), to_shape(c.per_axis("target_shape", 2, 0)), true);
}

Value bilinear_sampler_rule(Builder& b, const Call& c) {
  const Value grid = c.type() == "SpatialTransformer" ? affine_points(b, c, c[1]) : to_channels_last(b, c[1]);
  const op::GridSample sample{Interpolation::kLinear, GridPadding::kZeros, true};
  return to_channels_first(b, b.add(sample, {to_channels_last(b, c[0]), grid}));
}

}  // namespace

std::vector<Rule> layer_rules() {
  using B = Builder&;
  using C = const Call&;
  return {
      {"Convolution|Convolution_v1", convolution_rule},
      {"Deconvolution", deconvolution_rule},
      {"Pooling|Pooling_v1", pooling_rule},
      {"_contrib_AdaptiveAvgPooling2D",
       [](B b, C c) {
         return adaptive_pool(b, c[0], PoolFn::kAverage, to_shape(c.per_axis("output_size", 2, 1)), false);
       }},
      {"FullyConnected", fully_connected_rule},
      {kBatchNorms, batch_norm_rule},
      {"LayerNorm", layer_norm_rule},
      {"InstanceNorm", [](B b, C c) { return group_norm(b, c[0], c[0].dim(1), c[1], c[2], c.real("eps", 1e-3)); }},
      {"GroupNorm", group_norm_rule},
      {"L2Normalization", l2_normalization_rule},
      {"LRN", lrn_rule},
      {"softmax|log_softmax|softmin", softmax_rule},
      {"SoftmaxOutput|Softmax|SoftmaxActivation", softmax_layer_rule},
      {"Dropout", dropout_rule},
      {"_copy|identity|BlockGrad|stop_gradient|MakeLoss|make_loss|LinearRegressionOutput|MAERegressionOutput|SVMOutput|"
       "IdentityAttachKLSparseReg|_CrossDeviceCopy",
       identity_rule},
      {"UpSampling", upsampling_rule},
      {"_contrib_BilinearResize2D", bilinear_resize_rule},
      {"BilinearSampler|SpatialTransformer", bilinear_sampler_rule},
      {"GridGenerator", [](B b, C c) { return to_channels_first(b, affine_points(b, c, c[0])); }},
      {"Crop", crop_rule},
      {"Pad|pad", pad_rule},
      {"depth_to_space", [](B b, C c) { return depth_to_space(b, c[0], c.integer("block_size"), true); }},
      {"space_to_depth", [](B b, C c) { return space_to_depth(b, c[0], c.integer("block_size"), true); }},
  };
}

}  // namespace kiln::mxnet
