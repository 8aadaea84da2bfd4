// Convolutions, pools, padding and resampling.
#include <algorithm>
#include <numeric>

#include "readers/float_resize.hpp"
#include "readers/paddle/rules.hpp"

namespace kiln::paddle {
namespace {

/// For channels-last `x`. Paddings are one an axis, or axis by axis before and after.
Window window_attributes(const Call& c, Value x, const Ints& kernel) {
  const int axes = x.rank() - 2;
  Window window{c.per_axis("strides", axes, 1), c.per_axis("dilations", axes, 1), Shape(axes), Shape(axes)};
  const std::string algorithm = c.text("padding_algorithm");
  if (algorithm == "SAME") {
    window.dilations.assign(axes, 1);
    pad_same(window, x, kernel);
  } else if (algorithm != "VALID") {
    const int each = std::ssize(c.integers("paddings")) == 2 * axes ? 2 : 1;
    const Ints pads = c.per_axis("paddings", axes * each, 0);
    for (int i = 0; i < axes; ++i) window.pads_begin[i] = pads[i * each], window.pads_end[i] = pads[(i + 1) * each - 1];
  }
  return window;
}

Value conv_rule(Builder& b, const Call& c) {
  const bool last = is_channels_last(c);
  const Value x = image_last(b, c[0], last);
  const op::Conv conv{window_attributes(c, x, kernel_sizes(c[1])), c.integer("groups", 1)};
  return add_bias(b, image_back(b, b.add(conv, {x, to_channels_last(b, c[1])}), last), c.optional(2), last);
}

Value conv_transpose_rule(Builder& b, const Call& c) {
  const bool last = is_channels_last(c);
  const Value x = image_last(b, c[0], last);
  expect_rank(c[1], x.rank(), x.rank());
  const Ints kernel = kernel_sizes(c[1]), extra = c.per_axis("output_padding", x.rank() - 2, 0);
  const Shape wanted = c.sizes(2, "output_size");
  Window window = window_attributes(c, x, kernel);
  for (std::size_t i = 0; i < kernel.size(); ++i) {
    const Dim unpadded = (x.shape()[i + 1] - 1) * window.strides[i] + Dim(kernel[i] - 1) * window.dilations[i] + 1;
    window.pads_end[i] =
        i < wanted.size() ? unpadded - window.pads_begin[i] - wanted[i] : window.pads_end[i] - extra[i];
  }
  return add_bias(b, image_back(b, deconvolve(b, x, c[1], window, c.integer("groups", 1)), last), c.optional(3), last);
}

Value pool_rule(Builder& b, const Call& c) {
  const bool last = is_channels_last(c);
  const PoolFn fn = c.choice("pooling_type", "max|avg") == 0 ? PoolFn::kMax : PoolFn::kAverage;
  const std::size_t axes = spatial_axes(c[0], last).size();
  if (c.flag("global_pooling")) return adaptive_pool(b, c[0], fn, Shape(axes, 1), last);
  if (c.flag("adaptive")) return adaptive_pool(b, c[0], fn, c.sizes(1, "kernel_size|ksize"), last);
  const Value x = image_last(b, c[0], last);
  const Ints kernel = c.fixed(1, "kernel_size|ksize");
  op::Pool pool{fn, kernel, window_attributes(c, x, kernel), Shape(axes), !c.flag("exclusive", true)};
  if (c.flag("ceil_mode")) pool.overhang = ceil_overhang(pool.window, x, kernel, false);
  // An average counts as much padding after the image as before it.
  for (std::size_t i = 0; fn == PoolFn::kAverage && pool.count_padding && i < axes; ++i) {
    const Dim after = pool.window.pads_end[i] + pool.overhang[i];
    pool.window.pads_end[i] = min(after, pool.window.pads_begin[i]);
    pool.overhang[i] = after - pool.window.pads_end[i];
  }
  return image_back(b, b.add(pool, {x}), last);
}

/// The size of an interpolation's result: from a list, a tensor, scales or attributes, in that order.
void find_interpolated_size(const Call& c, op::Resize& how) {
  const Ints axes = spatial_axes(c[0], is_channels_last(c));
  how.shape = c.sizes(c.optional(2) ? 2 : 1, "");
  if (!how.shape.empty()) return;
  const std::vector<double> scales = c.fixed_reals(3, "scale");
  // The first version of these ops had one scale, and mapped coordinates by the sizes alone.
  const bool maps_by_scale = c.optional(3) || scales.size() == axes.size();
  constexpr const char* kSizes[] = {"out_d", "out_h", "out_w"};
  for (std::size_t i = 0; i < axes.size(); ++i) {
    const double scale = scales.empty() ? 0 : scales[std::min(i, scales.size() - 1)];
    how.shape.push_back(scale > 0 ? scaled_size(c[0].dim(axes[i]), scale) : c.integer(kSizes[3 - axes.size() + i]));
    how.scales.push_back(scale > 0 && maps_by_scale ? scale : 0);
  }
}

Value interpolate_rule(Builder& b, const Call& c) {
  op::Resize how;
  find_interpolated_size(c, how);
  const bool last = is_channels_last(c);
  const int first_axis = last ? 1 : 2;
  const Shape before = sizes_between(c[0], first_axis, first_axis + c[0].rank() - 2);
  const bool nearest = c.type().starts_with("nearest"), cubic = c.type().starts_with("bicubic"),
             corners = c.flag("align_corners", true);
  // Whatever the scales are, Paddle copies an image whose size they leave as it is.
  if (how.shape == before) return c[0];
  const auto may_keep_size = [](double scale) { return scale >= 1 && scale < 1.5; };
  if (!corners && !how.scales.empty() && std::ranges::all_of(how.scales, may_keep_size)) {
    const auto total = [](const Shape& sizes) { return std::accumulate(sizes.begin(), sizes.end(), Dim(0)); };
    b.require(total(before) + 1, Relation::kLessEqual, total(how.shape),
              "an image that its scale factor does not enlarge needs an engine of that fixed size");
  }
  const bool half_pixel = cubic || (!nearest && c.integer("align_mode", 1) == 0);
  how.interpolation = nearest ? Interpolation::kNearest : cubic ? Interpolation::kCubic : Interpolation::kLinear;
  how.coordinates = corners      ? ResizeCoordinates::kAlignCorners
                    : half_pixel ? ResizeCoordinates::kPytorchHalfPixel
                                 : ResizeCoordinates::kAsymmetric;
  how.rounding = corners ? NearestRounding::kRoundPreferCeil : NearestRounding::kFloor;
  for (std::size_t i = 0; cubic && !corners && i < std::min(before.size(), how.shape.size()); ++i) {
    if (how.shape[i] == 1 && before[i] != 1) unsupported("a bicubic resize to a size of 1");
  }
  const bool by_ratio = nearest && std::ranges::all_of(how.scales, [](double scale) { return scale == 0; });
  if (!by_ratio) return resize_image(b, c[0], how, last);
  const Value image = image_last(b, c[0], last);
  return image_back(b, resize_nearest_by_ratio(b, image, over_all_axes(image, how)), last);
}

Value pad_image_rule(Builder& b, const Call& c) {
  constexpr PadMode kModes[] = {PadMode::kConstant, PadMode::kReflect, PadMode::kWrap, PadMode::kEdge, PadMode::kEdge};
  const PadMode how = kModes[c.choice("mode", "constant|reflect|circular|replicate|edge")];
  const Ints axes = spatial_axes(c[0], is_channels_last(c));
  const Shape given = c.sizes(1, "paddings");
  if (given.size() != 2 * axes.size())
    refuse("the paddings {} do not fit {}", to_string(given), to_string(c[0].type()));
  Shape widths(2 * c[0].shape().size());
  for (std::size_t i = 0; i < given.size(); ++i) {
    // pad3d starts at the innermost axis, and pad2d at the outermost.
    widths[2 * axes[c.type() == "pad3d" ? axes.size() - 1 - i / 2 : i / 2] + i % 2] = given[i];
  }
  return pad_axes(b, c[0], widths, how, scalar(b, c[0].dtype(), c.real("pad_value|value", 0)));
}

Value grid_sample_rule(Builder& b, const Call& c) {
  const op::GridSample sample{
      c.choice("mode", "bilinear|nearest") == 0 ? Interpolation::kLinear : Interpolation::kNearest,
      static_cast<GridPadding>(c.choice("padding_mode", "zeros|border|reflection")), c.flag("align_corners", true)};
  return to_channels_first(b, b.add(sample, {to_channels_last(b, c[0]), c[1]}));
}

Value affine_grid_rule(Builder& b, const Call& c) {
  const Shape sizes = c.sizes(1, "output_shape");
  if (sizes.size() != 4) unsupported("a grid that is not two-dimensional");
  return affine_grid(b, c[0], {sizes[2], sizes[3]}, c.flag("align_corners", true));
}

/// Samples every tap at its shifted place; a pointwise convolution then does the rest.
Value deformable_conv_rule(Builder& b, const Call& c) {
  const Value x = c[0], weights = c[2];
  for (const Value operand : {x, c[1], weights}) expect_rank(operand, 4, 4);
  const Ints kernel = kernel_sizes(weights);
  const Window window = window_attributes(c, to_channels_last(b, x), kernel);
  const Dim& batch = x.dim(0);
  const Dim groups = c.integer("deformable_groups", 1), channels = floor_div(x.dim(1), groups);
  const Dim taps = element_count(kernel), height = c[1].dim(2), width = c[1].dim(3);
  const Value shifts = reshape(b, c[1], {batch * groups, kernel[0], kernel[1], 2, height, width});
  const auto coordinate = [&](int i) {
    const Value tap = mul(b, counting(b, kernel[i], i, 4), static_cast<double>(window.dilations[i]));
    const Value start = affine(b, counting(b, c[1].dim(2 + i), 2 + i, 4), static_cast<double>(window.strides[i]),
                               -static_cast<double>(window.pads_begin[i].value()));
    const Value pixel = add(b, slice_at(b, shifts, 3, i), cast(b, add(b, tap, start), x.dtype()));
    return sub(b, divide(b, affine(b, pixel, 2, 1), dim_scalar(b, x.dim(2 + i), x.dtype())), 1.0);
  };
  const Value grid =
      reshape(b, stack(b, {coordinate(1), coordinate(0)}, -1), {batch * groups, taps * height, width, 2});
  const Value images = to_channels_last(b, replace_axes(b, x, 0, 2, {batch * groups, channels}));
  Value samples = reshape(b, b.add(op::GridSample{}, {images, grid}), {batch, groups, taps, height, width, channels});
  if (c.optional(3)) samples = mul(b, samples, reshape(b, c[3], {batch, groups, taps, height, width, 1}));
  const Value columns = replace_axes(b, transpose(b, samples, {0, 3, 4, 1, 5, 2}), 3, 6, {x.dim(1) * taps});
  const Value filters = reshape(b, weights, {weights.dim(0), 1, 1, weights.dim(1) * taps});
  return to_channels_first(b, b.add(op::Conv{Window::plain(2), c.integer("groups", 1)}, {columns, filters}));
}

/// [N, C * taps, positions]
Value unfold_rule(Builder& b, const Call& c) {
  expect_rank(c[0], 4, 4);
  const Ints kernel = c.per_axis("kernel_sizes", 2, 1), strides = c.per_axis("strides", 2, 1),
             dilations = c.per_axis("dilations", 2, 1);
  const Ints pads = c.per_axis("paddings", 4, 0);
  Value x = pad_axes(b, c[0], {0, 0, 0, 0, pads[0], pads[2], pads[1], pads[3]}, PadMode::kConstant,
                     scalar(b, c[0].dtype(), 0));
  for (const int i : {1, 0}) {
    const Dim positions = floor_div(x.dim(2 + i) - Dim(kernel[i] - 1) * dilations[i] - 1, strides[i]) + 1;
    const Value taps = mul(b, counting(b, kernel[i], 0, 2), static_cast<double>(dilations[i]));
    x = gather(b, x, add(b, taps, mul(b, counting(b, positions), static_cast<double>(strides[i]))), 2 + i);
  }
  return reshape(b, transpose(b, x, {0, 1, 2, 4, 3, 5}),
                 {x.dim(0), x.dim(1) * kernel[0] * kernel[1], x.dim(3) * x.dim(5)});
}

}  // namespace

std::vector<Rule> window_rules() {
  return {
      {"conv2d|conv3d|depthwise_conv2d", conv_rule, "Input Filter Bias > Output"},
      {"conv2d_transpose|conv3d_transpose|depthwise_conv2d_transpose", conv_transpose_rule,
       "Input Filter output_size Bias > Output"},
      {"deformable_conv|deformable_conv_v1", deformable_conv_rule, "Input Offset Filter Mask > Output"},
      {"pool2d|pool3d|max_pool2d_with_index|max_pool3d_with_index", pool_rule, "X ksize"},
      {"nearest_interp|linear_interp|bilinear_interp|trilinear_interp|bicubic_interp|"
       "nearest_interp_v2|linear_interp_v2|bilinear_interp_v2|trilinear_interp_v2|bicubic_interp_v2",
       interpolate_rule, "X OutSize SizeTensor Scale"},
      {"pad2d|pad3d", pad_image_rule, "X Paddings"},
      {"pad",
       [](Builder& b, const Call& c) {
         return pad_axes(b, c[0], to_shape(c.integers("paddings")), PadMode::kConstant,
                         c.scalar(1, "pad_value", c[0].dtype(), 0));
       },
       "X pad_value"},
      {"grid_sample|grid_sampler", grid_sample_rule, "X Grid > Output"},
      {"affine_grid", affine_grid_rule, "Theta OutputShape > Output"},
      {"unfold", unfold_rule, "X > Y"},
  };
}

}  // namespace kiln::paddle
