// Convolutions and pools. ONNX puts channels first and the core last; passes cancel the transposes between layers.
#include "ir/limits.hpp"
#include "readers/onnx/ops/common.hpp"
#include "support/numeric.hpp"

namespace kiln::onnx {
namespace {

enum AutoPad { kNotSet, kValid, kSameUpper, kSameLower };

int auto_pad(const Call& c) { return c.choice("auto_pad", {"NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"}); }

/// A list with `count` entries of at least `lowest`. Some converters write an empty list for the default.
Ints window_list(const Call& c, std::string_view name, std::size_t count, std::int64_t fallback, std::int64_t lowest) {
  Ints values = c.integers(name, Ints());
  if (values.empty()) values.assign(count, fallback);
  expect_count(values.size(), count, name);
  for (const std::int64_t value : values) {
    if (value < lowest || value > INT32_MAX) refuse("{} {} is out of range", name, to_string(values));
  }
  return values;
}

Window explicit_window(const Call& c, std::size_t rank) {
  const Shape pads = to_shape(auto_pad(c) == kNotSet ? window_list(c, "pads", 2 * rank, 0, INT32_MIN) : Ints(2 * rank));
  const auto middle = pads.begin() + static_cast<std::ptrdiff_t>(rank);
  return {window_list(c, "strides", rank, 1, 1),
          window_list(c, "dilations", rank, 1, 1),
          {pads.begin(), middle},
          {middle, pads.end()}};
}

Value channels_last_input(Builder& b, Value x) {
  expect_rank(x, 3, kMaxRank, "the input");
  return to_channels_last(b, x);
}

Value conv_transpose_op(Builder& b, const Call& c) {
  const Value x = channels_last_input(b, c[0]);
  expect_rank(c[1], x.rank(), "the weights");
  const Ints kernel = kernel_of(c, c[1]);
  const std::size_t rank = kernel.size();
  Window window = explicit_window(c, rank);
  const Ints extra = window_list(c, "output_padding", rank, 0, 0);
  Ints wanted = c.integers("output_shape", Ints());
  if (wanted.size() == rank + 2) wanted.erase(wanted.begin(), wanted.begin() + 2);
  if (!wanted.empty()) expect_count(wanted.size(), rank, "output_shape");
  for (std::size_t i = 0; i < rank; ++i) {
    if (!wanted.empty() || auto_pad(c) >= kSameUpper) {
      const Dim& in = x.shape()[i + 1];
      const Dim whole = (in - 1) * window.strides[i] + Dim(kernel[i] - 1) * window.dilations[i] + 1 + extra[i];
      const Dim surplus = whole - (wanted.empty() ? in * window.strides[i] : Dim(wanted[i]));
      window.pads_begin[i] = max(floor_div(auto_pad(c) == kSameUpper ? surplus : surplus + 1, 2), 0);
      window.pads_end[i] = surplus - window.pads_begin[i];
    }
    window.pads_end[i] = window.pads_end[i] - extra[i];
  }

  // [C, O / groups, kernel...] to [O, kernel..., C / groups]
  const std::int64_t groups = c.positive("group", 1);
  const Dim inputs = equal_share(b, c[1].dim(0), groups, "the number of input channels"), outputs = c[1].dim(1);
  const Value grouped = reshape(b, c[1], {groups, inputs, outputs * product(to_shape(kernel))});
  const Value weights =
      reshape(b, transpose(b, grouped, {0, 2, 1}), joined(joined({outputs * groups}, to_shape(kernel)), {inputs}));
  return to_channels_first(b, add_optional(b, b.add(op::ConvTranspose{window, groups}, {x, weights}), c.optional(2)));
}

Items causal_conv_op(Builder& b, const Call& c) {
  const Value x = c[0];
  expect_rank(x, 3, "the input");
  expect_rank(c[1], 3, "the weights");
  const std::int64_t dilation = c.positive("dilation", 1);
  const Dim history = (c[1].dim(2) - 1) * dilation;
  const Value past = c.optional(3) ? c[3] : full(b, x.dtype(), {x.dim(0), x.dim(1), history}, 0);
  const Value samples = concat(b, {past, x}, 2);
  const op::Conv conv{{{1}, {dilation}, {0}, {0}}, x.dim(1).value()};
  Value y = b.add(conv, {to_channels_last(b, widen(b, samples)), to_channels_last(b, widen(b, c[1]))});
  if (c.optional(2)) y = add(b, y, widen(b, c[2]));
  if (c.choice("activation", {"none", "silu", "swish"}) != 0) y = activation(b, "Swish", y, {});
  return {to_channels_first(b, cast(b, y, x.dtype())), narrow(b, samples, 2, x.dim(2), history)};
}

op::Pool pool_of(const Call& c, PoolFn fn, Value x) {
  const auto rank = static_cast<std::size_t>(x.rank() - 2);
  if (!c.has("kernel_shape")) refuse("the attribute 'kernel_shape' is missing");
  const Ints kernel = window_list(c, "kernel_shape", rank, 0, 1);
  const Window window = window_of(c, x, kernel);
  const bool round_up = c.flag("ceil_mode") && auto_pad(c) < kSameUpper;
  op::Pool pool{fn, kernel, window, round_up ? ceil_overhang(window, x, kernel, true) : Shape(rank),
                c.flag("count_include_pad")};
  // With dilations, ONNX's own test data counts the cells that rounding up adds.
  if (pool.count_padding && window.dilations != Ints(rank, 1)) count_overhang(pool);
  return pool;
}

/// For each tap of each window over `sizes`, the row-major position of the cell that it reads, or -1 in the padding:
/// int64 [windows..., taps].
Value tap_positions(Builder& b, const Shape& sizes, const Shape& windows, const Shape& kernel, const Window& window) {
  const int rank = static_cast<int>(sizes.size());
  Value position = scalar(b, DType::kInt64, 0), inside = scalar(b, DType::kBool, 1);
  for (int i = 0; i < rank; ++i) {
    const Value start = mul(b, counting(b, windows[i], i, 2 * rank), static_cast<double>(window.strides[i]));
    const Value tap = mul(b, counting(b, kernel[i], rank + i, 2 * rank), static_cast<double>(window.dilations[i]));
    const Value at = sub(b, add(b, start, tap), dim_scalar(b, window.pads_begin[i])), size = dim_scalar(b, sizes[i]);
    inside =
        binary(b, BinaryFn::kAnd, inside, binary(b, BinaryFn::kAnd, less_than(b, -1.0, at), less_than(b, at, size)));
    position = add(b, mul(b, position, size), at);
  }
  return reshape(b, keep_where(b, inside, position, -1), joined(windows, {product(kernel)}));
}

/// The flat index in channels-first `x` of each maximum in `y`.
Value max_pool_indices(Builder& b, const Call& c, const op::Pool& pool, Value x, Value y) {
  const int rank = x.rank();
  const Shape sizes = sizes_between(x, 2, rank);
  const Value taps = tap_positions(b, sizes, sizes_between(y, 2, rank), to_shape(pool.kernel), pool.window);
  const Value cells = gather(b, reshape(b, x, {x.dim(0), x.dim(1), product(sizes)}), taps, 2);
  const Value passed_over =
      binary(b, BinaryFn::kOr, less_than(b, cells, unsqueeze(b, y, {rank})), less_than(b, taps, 0.0));
  const Value candidates = where(b, passed_over, dim_scalar(b, product(sizes)), taps);
  Value index = reduce(b, ReduceFn::kMin, candidates, {rank}, false);
  if (c.flag("storage_order")) {
    const Shape reversed(sizes.rbegin(), sizes.rend());
    Ints order = axis_range(0, rank - 2);
    const Value column_major =
        transpose(b, reshape(b, counting(b, product(sizes)), reversed), {order.rbegin(), order.rend()});
    index = gather(b, reshape(b, column_major, {product(sizes)}), index, 0);
  }
  const Value plane =
      add(b, mul(b, counting(b, x.dim(0), 0, rank), dim_scalar(b, x.dim(1))), counting(b, x.dim(1), 1, rank));
  return add(b, mul(b, plane, dim_scalar(b, product(sizes))), index);
}

Items max_pool_op(Builder& b, const Call& c) {
  const Value x = channels_last_input(b, c[0]);
  const op::Pool pool = pool_of(c, PoolFn::kMax, x);
  const Value y = to_channels_first(b, b.add(pool, {x}));
  return {y, c.wants(1) ? max_pool_indices(b, c, pool, c[0], y) : Value()};
}

Value max_unpool_op(Builder& b, const Call& c) {
  const Value x = c[0];
  expect_rank(x, 3, kMaxRank, "the input");
  const auto rank = static_cast<std::size_t>(x.rank() - 2);
  const Ints kernel = window_list(c, "kernel_shape", rank, 0, 1);
  const Window window = explicit_window(c, rank);
  Shape shape = x.shape();
  for (std::size_t i = 0; i < rank; ++i) {
    shape[i + 2] = (shape[i + 2] - 1) * window.strides[i] + kernel[i] - window.pads_begin[i] - window.pads_end[i];
  }
  if (c.optional(2)) shape = c.dims(2, 0);
  const Shape flat{product(x.shape())};
  const Value zeros = full(b, x.dtype(), {product(shape)}, 0);
  return reshape(b, b.add(op::ScatterElements{}, {zeros, reshape(b, c[1], flat), reshape(b, x, flat)}), shape);
}

Value lp_pool_op(Builder& b, const Call& c) {
  const auto p = static_cast<double>(c.positive("p", 2));
  const Value x = channels_last_input(b, widen(b, c[0]));
  op::Pool pool = pool_of(c, PoolFn::kAverage, x);
  // Every window must divide by the whole kernel, for the average to give the sum back.
  count_overhang(pool);
  const Value mean = b.add(pool, {binary(b, BinaryFn::kPow, unary(b, UnaryFn::kAbs, x), p)});
  const Value sum = mul(b, mean, static_cast<double>(element_count(pool.kernel)));
  return cast(b, to_channels_first(b, binary(b, BinaryFn::kPow, sum, 1 / p)), c[0].dtype());
}

Value global_pool(Builder& b, ReduceFn fn, Value x) {
  expect_rank(x, 2, kMaxRank, "the input");
  return x.rank() == 2 ? x : reduce(b, fn, x, axis_range(2, x.rank()), true);
}

Value global_lp_pool_op(Builder& b, const Call& c) {
  const auto p = static_cast<double>(c.positive("p", 2));
  const Value powers = binary(b, BinaryFn::kPow, unary(b, UnaryFn::kAbs, widen(b, c[0])), p);
  return cast(b, binary(b, BinaryFn::kPow, global_pool(b, ReduceFn::kSum, powers), 1 / p), c[0].dtype());
}

Shape window_counts(const Shape& sizes, const Shape& kernel, const Window& window) {
  Shape counts;
  for (std::size_t i = 0; i < sizes.size(); ++i) {
    const Dim room = sizes[i] + window.pads_begin[i] + window.pads_end[i] - (kernel[i] - 1) * window.dilations[i] - 1;
    counts.push_back(floor_div(room, window.strides[i]) + 1);
  }
  return counts;
}

Value col2im_op(Builder& b, const Call& c) {
  const Value x = c[0];
  expect_rank(x, 3, "the input");
  const Shape sizes = c.dims(1, 0), kernel = c.dims(2, 1);
  expect_count(kernel.size(), sizes.size(), "block_shape");
  const Window window = explicit_window(c, sizes.size());
  const Shape windows = window_counts(sizes, kernel, window);
  const Dim taps = product(kernel), channels = equal_share(b, x.dim(1), taps, "the input's axis 1");
  const Shape columns{x.dim(0), channels, taps * product(windows)};
  const Value by_tap = move_axis(b, tap_positions(b, sizes, windows, kernel, window), -1, 0);
  // Taps in the padding have position -1, and so add into one spare cell at the end.
  const Value zeros = full(b, x.dtype(), {x.dim(0), channels, product(sizes) + 1}, 0);
  const Value sums = b.add(op::ScatterElements{2, ScatterFn::kAdd},
                           {zeros, expand(b, reshape(b, by_tap, {columns[2]}), columns), reshape(b, x, columns)});
  return reshape(b, narrow(b, sums, 2, 0, product(sizes)), joined({x.dim(0), channels}, sizes));
}

/// Reads [N, H, W, C] images between their pixels, at rows and columns [N, P], as [N, P, C]. Zeros lie outside.
Value bilinear_samples(Builder& b, Value images, const std::vector<Value>& coordinates) {
  Value sum;
  for (int corner = 0; corner < 4; ++corner) {
    std::vector<Value> cell, shares;
    for (int i = 0; i < 2; ++i) {
      const Value at = add(b, unary(b, UnaryFn::kFloor, coordinates[i]), static_cast<double>(corner >> i & 1));
      const Value inside = minimum(b, maximum(b, at, 0.0), cast(b, dim_scalar(b, images.dim(i + 1) - 1), at.dtype()));
      const Value distance = unary(b, UnaryFn::kAbs, sub(b, at, coordinates[i]));
      shares.push_back(keep_where(b, equal_to(b, at, inside), sub(b, 1.0, distance), 0));
      cell.push_back(cast(b, inside, DType::kInt64));
    }
    const Value pixels = b.add(op::GatherND{1}, {images, stack(b, cell, 2)});
    sum = add_optional(b, mul(b, pixels, unsqueeze(b, mul(b, shares[0], shares[1]), {2})), sum);
  }
  return sum;
}

/// Samples every tap, and then mixes the taps with a pointwise convolution.
Value deform_conv_op(Builder& b, const Call& c) {
  const Value x = widen(b, c[0]);
  expect_rank(x, 4, "the input");
  expect_rank(c[1], 4, "the weights");
  const Shape kernel = to_shape(kernel_of(c, c[1])), sizes = sizes_between(x, 2, 4);
  const Window window = explicit_window(c, 2);
  const Shape out = window_counts(sizes, kernel, window);
  const Dim groups = c.positive("offset_group", 1), &n = x.dim(0), taps = product(kernel);
  const Dim channels = equal_share(b, x.dim(1), groups, "the number of channels");
  const Value offsets = reshape(b, widen(b, c[2]), {n * groups, kernel[0], kernel[1], 2, out[0], out[1]});
  std::vector<Value> coordinates;
  for (const int i : {0, 1}) {
    const Value start = mul(b, counting(b, out[i], 3 + i, 5), static_cast<double>(window.strides[i]));
    const Value tap = mul(b, counting(b, kernel[i], 1 + i, 5), static_cast<double>(window.dilations[i]));
    const Value base = cast(b, sub(b, add(b, start, tap), dim_scalar(b, window.pads_begin[i])), x.dtype());
    coordinates.push_back(reshape(b, add(b, base, slice_at(b, offsets, 3, i)), {n * groups, taps * product(out)}));
  }
  const Value images = to_channels_last(b, reshape(b, x, {n * groups, channels, sizes[0], sizes[1]}));
  Value samples = to_channels_first(b, bilinear_samples(b, images, coordinates));
  if (c.optional(4)) samples = mul(b, samples, reshape(b, widen(b, c[4]), {n * groups, 1, taps * product(out)}));
  const Value columns = to_channels_last(b, reshape(b, samples, {n, x.dim(1) * taps, out[0], out[1]}));
  const Value weights = reshape(b, c[1], {c[1].dim(0), 1, 1, c[1].dim(1) * taps});
  const Value y = b.add(op::Conv{Window::plain(2), c.positive("group", 1)}, {cast(b, columns, c[1].dtype()), weights});
  return to_channels_first(b, add_optional(b, y, c.optional(3)));
}

}  // namespace

Window window_of(const Call& c, Value x, const Ints& kernel) {
  Window window = explicit_window(c, kernel.size());
  if (auto_pad(c) >= kSameUpper) pad_same(window, x, kernel, auto_pad(c) == kSameLower);
  return window;
}

Ints kernel_of(const Call& c, Value weights) {
  const Ints kernel = static_sizes(sizes_between(weights, 2, weights.rank()));
  const Ints stated = c.integers("kernel_shape", Ints());
  if (!stated.empty() && stated != kernel) {
    refuse("kernel_shape is {}, but the weights are {}", to_string(stated), to_string(weights.type()));
  }
  return kernel;
}

Value convolution(Builder& b, const Call& c, Value x, Value weights, Value bias) {
  x = channels_last_input(b, x);
  expect_rank(weights, x.rank(), "the weights");
  if (bias) expect_rank(bias, 1, "the bias");
  const op::Conv conv{window_of(c, x, kernel_of(c, weights)), c.positive("group", 1)};
  return to_channels_first(b, add_optional(b, b.add(conv, {x, to_channels_last(b, weights)}), bias));
}

Value average_pool(Builder& b, const Call& c, Value x) {
  x = channels_last_input(b, x);
  return to_channels_first(b, b.add(pool_of(c, PoolFn::kAverage, x), {x}));
}

Rules window_rules() {
  return {
      {"Conv", [](Builder& b, const Call& c) { return convolution(b, c, c[0], c[1], c.optional(2)); },
       "auto_pad dilations group kernel_shape pads strides"},
      {"ConvTranspose", conv_transpose_op,
       "auto_pad dilations group kernel_shape pads strides output_padding output_shape"},
      {"CausalConvWithState", causal_conv_op, "activation dilation"},
      {"DeformConv", deform_conv_op, "dilations group kernel_shape pads strides offset_group"},
      {"MaxPool", max_pool_op, "auto_pad ceil_mode dilations kernel_shape pads strides storage_order"},
      {"AveragePool", [](Builder& b, const Call& c) { return average_pool(b, c, c[0]); },
       "auto_pad ceil_mode dilations kernel_shape pads strides count_include_pad"},
      {"LpPool", lp_pool_op, "auto_pad ceil_mode dilations kernel_shape pads strides p"},
      {"GlobalAveragePool", [](Builder& b, const Call& c) { return global_pool(b, ReduceFn::kMean, c[0]); }},
      {"GlobalMaxPool", [](Builder& b, const Call& c) { return global_pool(b, ReduceFn::kMax, c[0]); }},
      {"GlobalLpPool", global_lp_pool_op, "p"},
      {"MaxUnpool", max_unpool_op, "kernel_shape pads strides"},
      {"Col2Im", col2im_op, "dilations pads strides"},
  };
}

}  // namespace kiln::onnx
