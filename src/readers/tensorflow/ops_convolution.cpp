// Sliding windows, and the SpaceToBatch pair in which TensorFlow wraps a convolution to dilate it.
#include <algorithm>

#include "readers/tensorflow/call.hpp"

namespace kiln::tensorflow {
namespace {

/// The spatial entries of a list that has `each` entries for every axis, in `data_format` order.
Ints spatial_entries(const Call& c, const Ints& all, int rank, std::int64_t neutral = 1, int each = 1) {
  if (rank < 3 || std::ssize(all) != rank * each) refuse("{} does not fit a tensor of rank {}", to_string(all), rank);
  const auto first = all.begin() + (c.channels_first() ? 2 : 1) * each, last = first + (rank - 2) * each;
  const auto differs = [&](std::int64_t entry) { return entry != neutral; };
  if (std::any_of(all.begin(), first, differs) || std::any_of(last, all.end(), differs)) {
    refuse("a window over the batch or the channels, {}, is not supported", to_string(all));
  }
  if (std::any_of(first, last, [&](std::int64_t entry) { return entry < neutral || entry > kMaxWindow; })) {
    refuse("{} has an entry below {} or above {}", to_string(all), neutral, kMaxWindow);
  }
  return {first, last};
}

Value image_in(Call& c, Value x) {
  if (c.def.text("data_format") == "NCHW_VECT_C") refuse("the layout NCHW_VECT_C is not supported");
  return c.channels_first() ? to_channels_last(c.b, x) : x;
}
Value image_out(Call& c, Value y) { return c.channels_first() ? to_channels_first(c.b, y) : y; }

/// `x` is channels-last.
Window read_window(const Call& c, Value x, const Ints& kernel, const Ints& strides) {
  Window window = Window::plain(std::ssize(kernel));
  window.strides = spatial_entries(c, strides, x.rank());
  window.dilations = spatial_entries(c, c.def.integers("dilations", Ints(x.rank(), 1)), x.rank());
  if (window.strides.size() != kernel.size()) refuse("the filter does not fit an input of rank {}", x.rank());
  const std::string_view padding = c.def.text("padding");
  if (padding == "SAME") {
    pad_same(window, x, kernel);
  } else if (padding == "EXPLICIT") {
    const Ints pads = spatial_entries(c, c.def.integers("explicit_paddings"), x.rank(), 0, 2);
    for (std::size_t i = 0; i < pads.size(); ++i) (i % 2 == 0 ? window.pads_begin : window.pads_end)[i / 2] = pads[i];
  } else if (padding != "VALID") {
    refuse("the padding '{}' is unknown", printable(padding));
  }
  return window;
}

Ints kernel_of(Value filter) {
  if (filter.rank() < 3) refuse("the filter has rank {}", filter.rank());
  return static_sizes(std::span(filter.shape()).first(filter.rank() - 2));
}

/// [kernel..., in, multiplier] as [kernel..., 1, in * multiplier], which is how a grouped filter is laid out.
Value grouped_filter(Builder& b, Value filter) {
  Shape shape = to_shape(kernel_of(filter));
  shape.insert(shape.end(), {1, filter.dim(-2) * filter.dim(-1)});
  return reshape(b, filter, shape);
}

std::int64_t group_count(Value x, Value filter) {
  return x.dim(-1).is_constant() && filter.dim(-2).value() > 0 ? x.dim(-1).value() / filter.dim(-2).value() : 1;
}

bool is_depthwise(const Call& c) { return c.node.op.starts_with("Depthwise"); }

/// Convolves channels-last `x` with the node's filter.
Value convolve(Call& c, Value x, const Window& window) {
  const Value filter = is_depthwise(c) ? grouped_filter(c.b, c.in(1)) : c.in(1);
  const std::int64_t groups = is_depthwise(c) ? c.in(1).dim(-2).value() : group_count(x, filter);
  return c.b.add(op::Conv{window, groups}, {x, move_axis(c.b, filter, -1, 0)});
}

Value convert_conv(Call& c) {
  const Value x = image_in(c, c.in(0));
  return image_out(c, convolve(c, x, read_window(c, x, kernel_of(c.in(1)), c.def.integers("strides"))));
}

/// The gradient of a convolution whose input had the shape that input 0 gives.
Value convert_conv_transpose(Call& c) {
  const Value x = image_in(c, c.in(2)), filter = is_depthwise(c) ? grouped_filter(c.b, c.in(1)) : c.in(1);
  const Ints kernel = kernel_of(filter);
  Shape sizes = c.dims(0, 0);
  if (sizes.size() == kernel.size()) {
    sizes.insert(sizes.begin(), x.dim(0));
    sizes.push_back(c.in(1).dim(-2));
  } else if (c.channels_first() && sizes.size() > 2) {
    std::rotate(sizes.begin() + 1, sizes.begin() + 2, sizes.end());
  }
  if (std::ssize(sizes) != x.rank()) refuse("the result's shape has {} sizes", sizes.size());
  const Value result_like = full(c.b, x.dtype(), sizes, 0);
  Window window = read_window(c, result_like, kernel, c.def.integers("strides"));
  for (std::size_t i = 0; i < kernel.size(); ++i) {
    const Dim reach =
        (x.dim(static_cast<int>(i) + 1) - 1) * window.strides[i] + Dim(kernel[i] - 1) * window.dilations[i] + 1;
    window.pads_end[i] = reach - window.pads_begin[i] - sizes[i + 1];
  }
  // [kernel..., out / groups, in] to [out, kernel..., in / groups]
  const std::int64_t groups = std::max<std::int64_t>(group_count(result_like, filter), 1);
  Shape shape = to_shape(kernel);
  shape.insert(shape.end(), {filter.dim(-2), groups, floor_div(filter.dim(-1), groups)});
  const Value by_group = move_axis(c.b, move_axis(c.b, reshape(c.b, filter, shape), -3, 0), -2, 0);
  shape.assign(by_group.shape().begin() + 1, by_group.shape().end());
  shape[0] = shape[0] * groups;
  return image_out(c, c.b.add(op::ConvTranspose{window, groups}, {x, reshape(c.b, by_group, shape)}));
}

Value convert_pool(Call& c) {
  const Value x = image_in(c, c.in(0));
  const bool listed = c.inputs.size() > 1;
  const Ints kernel = spatial_entries(c, listed ? c.ints(1) : c.def.integers("ksize"), x.rank());
  const Window window = read_window(c, x, kernel, listed ? c.ints(2) : c.def.integers("strides"));
  const PoolFn fn = c.node.op.starts_with("Max") ? PoolFn::kMax : PoolFn::kAverage;
  return image_out(c, c.b.add(op::Pool{fn, kernel, window, Shape(kernel.size(), 0)}, {x}));
}

Value convert_image_patches(Call& c) {
  Value x = c.in(0);
  const Ints kernel = spatial_entries(c, c.def.integers("ksizes"), 4);
  if (x.rank() != 4 || element_count(kernel) > kMaxResults) refuse("it needs images, and a smaller window");
  Window window = Window::plain(2);
  window.strides = spatial_entries(c, c.def.integers("strides"), 4);
  window.dilations = spatial_entries(c, c.def.integers("rates"), 4);
  if (c.def.text("padding") == "SAME") pad_same(window, x, kernel);
  x = c.b.add(op::Pad{PadMode::kConstant,
                      {0, window.pads_begin[0], window.pads_begin[1], 0},
                      {0, window.pads_end[0], window.pads_end[1], 0}},
              {x, scalar(c.b, x.dtype(), 0)});
  // Each gather turns a spatial axis into [positions, taps].
  for (const int i : {1, 0}) {
    const Dim positions = floor_div(x.dim(i + 1) - (kernel[i] - 1) * window.dilations[i] - 1, window.strides[i]) + 1;
    const Value starts = mul(c.b, c.b.add(op::Iota{positions}), dim_scalar(c.b, window.strides[i]));
    const Value taps = mul(c.b, c.b.add(op::Iota{kernel[i]}), dim_scalar(c.b, window.dilations[i]));
    x = gather(c.b, x, add(c.b, unsqueeze(c.b, starts, {1}), taps), i + 1);
  }
  x = transpose(c.b, x, {0, 1, 3, 2, 4, 5});
  return reshape(c.b, x, {x.dim(0), x.dim(1), x.dim(2), x.dim(3) * x.dim(4) * x.dim(5)});
}

/// A SpaceToBatch's or BatchToSpace's settings, with an entry for every axis of its input.
struct Blocks {
  Ints sizes;
  Shape begin, end;
};

Blocks read_blocks(const Call& c) {
  const bool general = c.node.op.ends_with("ND");
  const Ints sizes = general ? c.ints(1) : Ints(2, c.def.integer("block_size"));
  const Shape margins = c.exact_dims(general ? 2 : 1, 2 * sizes.size(), 0);
  const int rank = c.in(0).rank();
  if (std::ssize(sizes) >= rank || element_count(sizes) == 0) refuse("the blocks {} do not fit", to_string(sizes));
  Blocks blocks{Ints(rank, 1), Shape(rank, 0), Shape(rank, 0)};
  for (std::size_t i = 0; i < sizes.size(); ++i) {
    blocks.sizes[i + 1] = sizes[i];
    blocks.begin[i + 1] = margins[2 * i];
    blocks.end[i + 1] = margins[2 * i + 1];
  }
  return blocks;
}

/// From [N, size / block, block, ...] to [block..., N, size / block...].
Ints blocks_first(int rank) {
  Ints perm;
  for (int axis = 1; axis < rank; ++axis) perm.push_back(2 * axis);
  perm.push_back(0);
  for (int axis = 1; axis < rank; ++axis) perm.push_back(2 * axis - 1);
  return perm;
}

Value convert_space_to_batch(Call& c) {
  const Blocks blocks = read_blocks(c);
  const Value x =
      c.b.add(op::Pad{PadMode::kConstant, blocks.begin, blocks.end}, {c.in(0), scalar(c.b, c.in(0).dtype(), 0)});
  Shape apart = {x.dim(0)}, result = {x.dim(0) * element_count(blocks.sizes)};
  for (int axis = 1; axis < x.rank(); ++axis) {
    result.push_back(floor_div(x.dim(axis), blocks.sizes[axis]));
    apart.insert(apart.end(), {result.back(), blocks.sizes[axis]});
  }
  return reshape(c.b, transpose(c.b, reshape(c.b, x, apart), blocks_first(x.rank())), result);
}

/// BatchToSpace(Conv(SpaceToBatch(x))) as one dilated convolution; none if this is not that. A one-dimensional
/// convolution lies between an ExpandDims and a Squeeze as well.
Value as_dilated_conv(Call& c, const Blocks& crops) {
  const auto producer_if = [](const std::optional<Call>& call, std::string_view op) {
    return call && call->node.op == op ? call->producer(0) : call;
  };
  const std::optional<Call> last = c.producer(0);
  std::optional<Call> conv = producer_if(last, "Squeeze");
  if (!conv || (conv->node.op != "Conv2D" && conv->node.op != "Conv3D" && conv->node.op != "DepthwiseConv2dNative")) {
    return {};
  }
  const std::optional<Call> first = conv->producer(0), batched = producer_if(first, "ExpandDims");
  const bool expanded = last->node.op == "Squeeze";
  if (!batched || !batched->node.op.starts_with("SpaceToBatch") || expanded != (first->node.op == "ExpandDims"))
    return {};
  Blocks pads = read_blocks(*batched);
  const int rank = conv->in(0).rank();
  const Ints ones(rank, 1);
  if (pads.sizes != crops.sizes || conv->def.text("padding") != "VALID" || conv->def.integers("strides") != ones ||
      conv->def.integers("dilations", ones) != ones) {
    return {};
  }
  // Cropping the result is the same as padding less.
  for (std::size_t axis = 0; axis < pads.sizes.size(); ++axis) {
    pads.begin[axis] = pads.begin[axis] - crops.begin[axis];
    pads.end[axis] = pads.end[axis] - crops.end[axis];
    if (pads.begin[axis].min() < 0 || pads.end[axis].min() < 0) return {};
  }
  Value x = batched->in(0);
  Ints unit_axis;
  if (expanded) {
    unit_axis = {normalize_axis(first->integer(1), rank)};
    if (unit_axis[0] == 0 || normalize_axes(last->def.integers("squeeze_dims"), rank) != unit_axis) return {};
    pads.sizes.insert(pads.sizes.begin() + unit_axis[0], 1);
    for (Shape* side : {&pads.begin, &pads.end}) side->insert(side->begin() + unit_axis[0], 0);
    x = unsqueeze(c.b, x, unit_axis);
  }
  const int channel = conv->channels_first() ? 1 : rank - 1;
  if (pads.sizes[channel] != 1 || crops.begin[conv->channels_first() ? 1 : crops.begin.size() - 1] != Dim(0) ||
      pads.begin[channel] != Dim(0) || pads.end[channel] != Dim(0)) {
    return {};
  }
  Window window{Ints(rank - 2, 1), {}, {}, {}};
  for (int axis = 1; axis < rank; ++axis) {
    if (axis == channel) continue;
    window.dilations.push_back(pads.sizes[axis]);
    window.pads_begin.push_back(pads.begin[axis]);
    window.pads_end.push_back(pads.end[axis]);
  }
  const SourceNode absorbed[] = {{conv->node.name, std::string(conv->node.op)},
                                 {batched->node.name, std::string(batched->node.op)},
                                 {c.node.name, std::string(c.node.op)}};
  c.b.set_sources({std::begin(absorbed), std::end(absorbed)});
  const Value y = image_out(*conv, convolve(*conv, image_in(*conv, x), window));
  return expanded ? squeeze(c.b, y, unit_axis) : y;
}

Value convert_batch_to_space(Call& c) {
  const Blocks blocks = read_blocks(c);
  if (const Value dilated = as_dilated_conv(c, blocks)) return dilated;
  const Value x = c.in(0);
  Shape apart = to_shape(std::span(blocks.sizes).subspan(1)),
        whole = {floor_div(x.dim(0), element_count(blocks.sizes))};
  apart.push_back(whole[0]);
  for (int axis = 1; axis < x.rank(); ++axis) {
    apart.push_back(x.dim(axis));
    whole.push_back(x.dim(axis) * blocks.sizes[axis]);
  }
  Value y = reshape(c.b, transpose(c.b, reshape(c.b, x, apart), inverse_permutation(blocks_first(x.rank()))), whole);
  for (int axis = 1; axis < x.rank(); ++axis) {
    y = narrow(c.b, y, axis, blocks.begin[axis], whole[axis] - blocks.begin[axis] - blocks.end[axis]);
  }
  return y;
}

/// `variant` is 1 for SpaceToDepth.
Value convert_depth_and_space(Call& c) {
  const Value x = image_in(c, c.in(0));
  const std::int64_t block = c.def.integer("block_size");
  if (x.rank() != 4 || block < 1) refuse("it needs images, and a positive 'block_size'");
  const Dim &n = x.dim(0), &h = x.dim(1), &w = x.dim(2), &depth = x.dim(3), area = Dim(block) * block;
  const bool to_depth = c.variant == 1;
  const Shape apart = to_depth ? Shape{n, floor_div(h, block), block, floor_div(w, block), block, depth}
                               : Shape{n, h, w, block, block, floor_div(depth, area)};
  const Shape result = to_depth ? Shape{n, apart[1], apart[3], depth * area} : Shape{n, h * block, w * block, apart[5]};
  return image_out(c, reshape(c.b, transpose(c.b, reshape(c.b, x, apart), {0, 1, 3, 2, 4, 5}), result));
}

constexpr OpRule kConvolutionRules[] = {
    {"AvgPool", convert_pool},
    {"AvgPool3D", convert_pool},
    {"BatchToSpace", convert_batch_to_space},
    {"BatchToSpaceND", convert_batch_to_space},
    {"Conv2D", convert_conv},
    {"Conv2DBackpropInput", convert_conv_transpose},
    {"Conv3D", convert_conv},
    {"Conv3DBackpropInputV2", convert_conv_transpose},
    {"DepthToSpace", convert_depth_and_space, 0},
    {"DepthwiseConv2dNative", convert_conv},
    {"DepthwiseConv2dNativeBackpropInput", convert_conv_transpose},
    {"ExtractImagePatches", convert_image_patches},
    {"MaxPool", convert_pool},
    {"MaxPool3D", convert_pool},
    {"MaxPoolV2", convert_pool},
    {"SpaceToBatch", convert_space_to_batch},
    {"SpaceToBatchND", convert_space_to_batch},
    {"SpaceToDepth", convert_depth_and_space, 1},
};

}  // namespace

std::span<const OpRule> convolution_rules() { return kConvolutionRules; }

}  // namespace kiln::tensorflow
