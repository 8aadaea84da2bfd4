#include "backends/cuda/layer_cases.hpp"

#include <array>
#include <limits>

#include "support/numeric.hpp"

namespace kiln::harness {
namespace {

Window padded_window(std::int64_t stride, std::int64_t pad, std::int64_t dilation = 1) {
  return {{stride, stride}, {dilation, dilation}, {pad, pad}, {pad, pad}};
}

Value rectified(Model& m, Value x) { return unary(m, UnaryFn::kRelu, x); }

Value quantized(Model& m, Value x, DType to) {
  m.integer_slack = 1;
  return m.add(op::Quantize{}, {x, scalar(m, x.dtype(), 0.03), scalar(m, to, 0)});
}

void define_merged_attention(Model& m, DType type) {
  const Dim n = m.dynamic("n", {2, 1, 3, 1}), length = m.dynamic("length", {197, 1, 64, 300});
  for (const std::int64_t depth : {64, 40, 128}) {
    const auto parts = split(m, m.input(type, {n, length, 9, depth}), 2, {3, 3, 3});
    m.output(m.add(op::Attention{0.4, depth == 40}, parts));
    if (depth == 40) continue;
    const Value mask = m.input(type, {n, 1, depth == 64 ? Dim(1) : length, length}, {-4, 0});
    m.output(m.add(op::Attention{0.4, depth == 128}, {parts[0], parts[1], parts[2], mask}));
  }
}

void define_attention_sizes(Model& m, DType type) {
  const Value many = m.input(type, {12, 128, 12, 32}), past = m.input(type, {2, 777, 2, 256});
  m.output(m.add(op::Attention{0.5}, {many, many, many, m.input(type, {12, 1, 1, 128}, {-4, 0})}));
  m.output(m.add(op::Attention{0.1, true}, {m.input(type, {2, 1, 8, 256}), past, past}));
  const Value queries = m.input(type, {8, 100, 8, 64}), keys = m.input(type, {8, 141, 2, 64});
  m.output(m.add(op::Attention{0.4}, {queries, keys, keys, m.input(kF32, {8, 100, 141}, {-4, 0})}));
  const Value deep = m.input(type, {4, 132, 8, 128});
  m.output(m.add(op::Attention{0.2, true}, {deep, deep, narrow(m, deep, 3, 8, 16), m.input(type, {132, 132})}));
  m.output(m.add(op::Attention{0.2}, {deep, deep, deep}));
  const Value whole = m.input(type, {4, 128, 12, 64}), far = m.input(type, {4, 512, 12, 64});
  m.output(m.add(op::Attention{0.4}, {whole, whole, whole, m.input(type, {4, 1, 128, 128})}));
  m.output(m.add(op::Attention{0.4}, {whole, far, far}));
  if (type == kF16) m.output(quantized(m, m.add(op::Attention{0.5, true}, {many, many, many}), kI8));
}

/// Enough tiles of queries for Hopper's pipeline, and at first more than it has blocks.
void define_long_attention(Model& m, DType type) {
  const Dim n = m.dynamic("n", {5, 1, 2}), queries = m.dynamic("queries", {270, 1, 130});
  const Dim keys = m.dynamic("keys", {333, 5, 0});
  const Value q = m.input(type, {n, queries, 10, 64}), k = m.input(type, {n, keys, 5, 64});
  m.output(m.add(op::Attention{0.4}, {q, k, m.input(type, {n, keys, 5, 64})}));
  m.output(
      m.add(op::Attention{0.4, true, true, 3}, {narrow(m, k, 2, 0, 4), narrow(m, q, 2, 0, 2), narrow(m, q, 2, 2, 2)}));
  // Scores that are too large to be shifted by a multiply-add.
  const Value few = narrow(m, q, 2, 0, 3);
  m.output(m.add(op::Attention{64}, {few, few, narrow(m, few, 3, 8, 24)}));
}

void define_head_sizes(Model& m, DType type) {
  for (const std::int64_t depth : {40, 80, 96, 128, 160, 256, 512}) {
    const std::int64_t heads = depth > 256 ? 1 : 11;
    const auto parts = split(m, m.input(type, {1, 260, 3 * heads, depth}), 2, {heads, heads, heads});
    m.output(m.add(op::Attention{0.3, depth % 64 == 32}, parts));
  }
}

void define_masked_attention(Model& m, DType type) {
  constexpr std::int64_t kLength = 400;
  constexpr double kInf = std::numeric_limits<double>::infinity();
  const auto parts = split(m, m.input(type, {3, kLength, 9, 64}), 2, {3, 3, 3});
  const auto attend = [&](const op::Attention& attention, Value bias) {
    m.output(m.add(attention, {parts[0], parts[1], parts[2], bias}));
  };
  const auto mask = [&](Value seen, double fill) { return where(m, seen, scalar(m, kF32, 0), scalar(m, kF32, fill)); };
  const auto both = [&](Value a, Value b) { return binary(m, BinaryFn::kAnd, a, b); };
  const Value keys = m.input(Tensor::from_ints(kI64, {kLength}, axis_range(0, kLength)));
  const Value lengths = m.input(Tensor::from_ints(kI64, {3, 1, 1, 1}, {kLength, 131, 0}));
  const Value is_real = less_than(m, keys, lengths);
  const Value distance = unary(m, UnaryFn::kAbs, sub(m, keys, unsqueeze(m, keys, {1})));
  const Value is_near = less_than(m, distance, 37.0);
  attend({0.4}, mask(is_real, lowest_of(kF32)));
  attend({0.4, false, true}, mask(both(is_near, is_real), -kInf));
  attend({0.4}, mask(both(is_near, is_real), lowest_of(kF32)));
  // Padding at the start, a window with a hole, and one that only weakens what is beyond it.
  attend({0.4, true, true}, mask(unary(m, UnaryFn::kNot, is_real), -kInf));
  attend({0.4}, mask(both(is_near, less_than(m, 3.0, distance)), -kInf));
  attend({0.4}, mask(is_near, -2));
  const Value places = m.literal(Tensor::from_ints(kI64, {kLength}, axis_range(0, kLength)));
  const Value later = sub(m, places, m.literal(Tensor::from_ints(kI64, {kLength, 1}, axis_range(0, kLength))));
  attend({0.4}, mask(less_than(m, unary(m, UnaryFn::kAbs, add(m, later, 30.0)), 70.0), lowest_of(kF32)));
  for (const double inside : {0.0, 0.5}) {
    std::vector<double> band;
    for (std::int64_t i = 0; i < kLength * kLength; ++i) {
      const std::int64_t query = i / kLength, key = i % kLength;
      band.push_back(key > query + 20 || key < query - 150 ? lowest_of(kF32) : key == 390 ? inside : 0);
    }
    attend({0.4}, m.literal(Tensor::from_doubles(kF32, {kLength, kLength}, band)));
  }
}

void define_computed_biases(Model& m, DType type) {
  m.tolerance = type == kF16 ? 4e-3 : 2e-5;
  constexpr std::int64_t kHeads = 6;
  const Dim n = 2;
  for (const auto& [height, width] : {std::array<std::int64_t, 2>{20, 14}, {19, 15}}) {
    const std::int64_t length = height * width;
    const auto parts = split(m, m.input(type, {n, length, 3 * kHeads, 32}), 2, {kHeads, kHeads, kHeads});
    const auto attend = [&](Value bias) {
      m.output(
          m.add(op::Attention{0.4}, {parts[0], parts[1], parts[2], reshape(m, bias, {n, kHeads, length, length})}));
    };
    const Value rows = transpose(m, m.input(type, {height, n * kHeads, width, height, 1}), {1, 0, 2, 3, 4});
    attend(add(m, rows, m.input(type, {n * kHeads, height, width, 1, width})));
    const auto relative = [&] {
      const Value indices = expand(m, m.input(kI64, {1, length, length}, {-30, 29}), {n * kHeads, 1, 1});
      return m.add(op::GatherElements{2}, {m.input(type, {n * kHeads, length, 30}), indices});
    };
    const Value to_keys = relative();
    attend(add(m, to_keys, transpose(m, mul(m, relative(), 0.5), {0, 2, 1})));
  }
}

void define_group_norms(Model& m, DType type) {
  m.tolerance = type == kF16 ? 4e-3 : 5e-5;
  const Dim n = m.dynamic("n", {2, 3, 1}), height = m.dynamic("height", {67, 1, 9});
  for (const auto& [groups, each] : {std::array<std::int64_t, 2>{32, 4}, {8, 10}, {3, 16}, {5, 7}}) {
    const Value x = m.input(type, {n, height, 65, groups, each}, {9, 10});
    const Value normed = m.add(op::Norm{{1, 2, 4}, 1e-5, each == 16}, {x, m.weight(type, {groups, each})});
    m.output(each == 10 ? add(m, normed, x) : rectified(m, normed));
  }
  m.output(m.add(op::Norm{{1, 2}}, {m.input(type, {n, height, 1000}), m.weight(type, {1000})}));
}

Value pointwise(Model& m, Value x, std::int64_t outputs) {
  const Value weights = m.weight(x.dtype(), {outputs, 1, 1, x.dim(-1).value()}, {-0.3, 0.3});
  return add(m, m.add(op::Conv{Window::plain(2)}, {x, weights}), m.weight(x.dtype(), {outputs}));
}

void define_shuffled_channels(Model& m, DType type) {
  m.tolerance = type == kF16 ? 8e-3 : 2e-5;
  const Dim n = odd_batch(m);
  const Value image = m.input(type, {n, 9, 7, 24});
  Value kept = pointwise(m, image, 58), x = pointwise(m, image, 58);
  for (int block = 0; block < 3; ++block) {
    const Value pairs = reshape(m, concat(m, {kept, x}, 3), {n, 9, 7, 2, 58});
    const auto halves = split(m, reshape(m, transpose(m, pairs, {0, 1, 2, 4, 3}), {n, 9, 7, 116}), 3, {58, 58});
    kept = halves[0];
    const Value narrowed = rectified(m, pointwise(m, halves[1], 21));
    const Value filtered =
        m.add(op::Conv{padded_window(1, 1), 21}, {narrowed, m.weight(type, {21, 3, 3, 1}, {-0.4, 0.4})});
    x = pointwise(m, add(m, filtered, pointwise(m, image, 21)), 58);
  }
  const Value pooled = m.add(op::Pool{PoolFn::kMax, {2, 2}, padded_window(2, 0), {0, 0}}, {concat(m, {kept, x}, 3)});
  m.output(pointwise(m, pooled, 10));
}

void define_excitations(Model& m, DType type) {
  m.tolerance = type == kF16 ? 4e-3 : 2e-5;
  const Dim n = m.dynamic("n", {3, 1, 40});
  for (const auto& [channels, hidden] : {std::array<std::int64_t, 2>{672, 28}, {32, 1}, {75, 64}}) {
    const Value x = m.input(type, {n, 13, channels == 32 ? 131 : 3, channels});
    const Value squeezed = rectified(m, pointwise(m, reduce(m, ReduceFn::kMean, x, {1, 2}, true), hidden));
    const Value sums = channels == 75 ? matmul(m, reshape(m, squeezed, {n, hidden}), m.weight(type, {hidden, channels}))
                                      : pointwise(m, squeezed, channels);
    const Value gated = mul(m, reshape(m, unary(m, UnaryFn::kSigmoid, sums), {n, 1, 1, channels}), x);
    m.output(channels == 32 ? add(m, gated, m.input(x.dtype(), x.shape())) : gated);
  }
}

void define_upsampling(Model& m, DType type) {
  m.tolerance = type == kF16 ? 4e-3 : 2e-5;
  const Dim n = m.dynamic("n", {2, 1}), height = m.dynamic("height", {19, 1});
  const Value x = m.input(type, {n, height, 17, 32});
  using enum NearestRounding;
  for (const auto& [coordinates, rounding] : {std::pair(ResizeCoordinates::kAsymmetric, kFloor),
                                              {ResizeCoordinates::kHalfPixel, kRoundPreferCeil},
                                              {ResizeCoordinates::kTfHalfPixelForNearest, kFloor},
                                              {ResizeCoordinates::kHalfPixel, kFloor}}) {
    const op::Resize resize{{n, height * 2, 34, 32}, {1, 2, 2, 1}, Interpolation::kNearest, coordinates, rounding};
    const std::int64_t outputs = rounding == kFloor ? 24 : 3;
    const Value y = m.add(op::Conv{padded_window(1, 1)}, {m.add(resize, {x}), m.weight(type, {outputs, 3, 3, 32})});
    m.output(rectified(m, add(m, y, m.weight(type, {outputs}))));
  }
}

void define_dense_blocks(Model& m, DType type) {
  m.tolerance = type == kF16 ? 8e-3 : 2e-5;
  Value x = pointwise(m, m.input(type, {odd_batch(m), 13, 11, 16}), 64);
  for (int block = 0; block < 2; ++block) {
    std::vector<Value> parts = {x};
    for (int layer = 0; layer < 3; ++layer) {
      const Value all = layer == 0 ? x : concat(m, parts, 3);
      const Value weights = m.weight(type, {32, 3, 3, all.dim(-1).value()}, {-0.06, 0.06});
      parts.push_back(rectified(m, m.add(op::Conv{padded_window(1, 1)}, {all, weights})));
    }
    x = add(m, x, pointwise(m, concat(m, parts, 3), 64));
  }
  m.output(x);
}

void define_repeated_scatters(Model& m, DType type) {
  const Dim count = m.dynamic("count", {301, 0, 1});
  const Value x = m.input(type, {3, 40, 24}), tuples = m.input(kI64, {count, 2}, {-3, 2});
  const Value along = m.input(kI32, {2, count, 5}, {-40, 39});
  using enum ScatterFn;
  for (const ScatterFn fn : {kReplace, kAdd, kMul, kMin}) {
    if (fn == kMul && type != kF32 && type != kF64) continue;  // The reference multiplies in a wider type.
    const Range range = fn == kMul ? Range{0.5, 1.5} : Range{};
    m.output(m.add(op::ScatterND{fn}, {x, tuples, m.input(type, {count, 24}, range)}));
    m.output(m.add(op::ScatterElements{1, fn}, {x, along, m.input(type, {2, count, 5}, range)}));
  }
}

void define_extreme_sums(Model& m) {
  constexpr double kInf = std::numeric_limits<double>::infinity(), kNan = std::numeric_limits<double>::quiet_NaN();
  const std::vector<double> pairs = {kInf,     1,        1e30, -kInf, kInf, -kInf, 2, kNan,
                                     0x1p-149, 0x1p-140, 3e38, 3e38,  0,    0,     7, -7};
  const Value updates = m.input(Tensor::from_doubles(kF32, {16}, pairs));
  const Value indices = m.input(Tensor::from_ints(kI64, {16}, {0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5, 6, 6, 7, 7}));
  const Value data = m.input(Tensor::from_doubles(kF32, {9}, {1, 1, 1, 1, 0, 1, 1, 1, 1}));
  m.output(m.add(op::ScatterElements{0, ScatterFn::kAdd}, {data, indices, updates}));
  m.tolerance = 0;
}

void define_residual_norms(Model& m, DType type) {
  m.tolerance = type == kF16 ? 4e-3 : 2e-5;
  const Dim rows = m.dynamic("rows", {37, 1, 600});
  for (const std::int64_t length : {768, 100, 9000}) {
    const Value sum = add(m, m.input(type, {rows, length}), m.input(type, {rows, length}));
    const Value norm = m.add(op::Norm{{1}}, {sum, m.weight(type, {length}), m.weight(type, {length})});
    m.output(length == 100 ? rectified(m, norm) : quantized(m, norm, kI8));
    m.output(concat(m, {sum, length == 100 ? sum : norm}, 0));
  }
}

void define_long_rows(Model& m, DType type) {
  const Dim n = m.dynamic("n", {2, 1});
  const Value image = m.input(type, {n, 75, 67, 48}, {0, 1}), line = m.input(type, {n, 100003}, {0, 1});
  m.output(reduce(m, ReduceFn::kMean, image, {1, 2}, true));
  m.output(m.add(op::Norm{{1, 2}}, {image}));
  m.output(m.add(op::Norm{{1, 3}}, {reshape(m, image, {n, 75 * 67, 4, 12})}));
  m.output(softmax(m, line, 1, true));
  m.output(m.add(op::ArgReduce{1}, {line}));
  for (const Value result : m.add_multi(op::TopK{1, 300}, {line})) m.output(result);
}

void define_depthwise(Model& m, DType type) {
  const Dim n = m.dynamic("n", {5, 1}), height = m.dynamic("height", {29, 4});
  for (const auto& [channels, taps, stride] :
       {std::array<std::int64_t, 3>{96, 3, 1}, {40, 5, 2}, {64, 7, 1}, {7, 3, 2}}) {
    const Value x = m.input(type, {n, height, 23, channels});
    const Value filters = m.weight(is_float(type) ? type : kI8, {channels, taps, taps, 1});
    const Value y = m.add(op::Conv{padded_window(stride, taps / 2), channels, is_float(type) ? 0 : 9}, {x, filters});
    m.output(is_float(type) ? rectified(m, add(m, y, m.weight(type, {channels}))) : y);
  }
}

/// Inverted residual blocks: whole, with a cluster's worth of hidden channels, and without either pointwise layer.
void define_separable_blocks(Model& m, DType type) {
  m.tolerance = type == kF16 ? 4e-3 : 3e-2;
  const auto convolve = [&](Value x, const op::Conv& conv, const Ints& filters, Value residual = {}) {
    Program p;
    const int sums = p.input(0, kF32), biased = p.binary(BinaryFn::kAdd, sums, p.input(1, kF32));
    const int y = residual ? p.binary(BinaryFn::kAdd, biased, p.input(2, type)) : p.unary(UnaryFn::kRelu, biased);
    p.cast(y, type);
    std::vector<Value> operands = {x, m.weight(type, filters), m.weight(kF32, {filters[0]})};
    if (residual) operands.push_back(residual);
    return m.add(with_epilogue(conv, p), operands);
  };
  const auto pointwise = [&](Value x, std::int64_t channels, Value residual = {}) {
    return convolve(x, {Window::plain(2)}, {channels, 1, 1, x.dim(3).value()}, residual);
  };
  const auto depthwise = [&](Value x, std::int64_t taps, std::int64_t stride) {
    return convolve(x, {padded_window(stride, taps / 2), x.dim(3).value()}, {x.dim(3).value(), taps, taps, 1});
  };
  const Dim n = m.dynamic("n", {1, 3}), height = m.dynamic("height", {13, 4});
  const Value narrow = m.input(type, {n, height, 19, 24}), wide = m.input(type, {n, 7, 7, 104});
  m.output(pointwise(depthwise(pointwise(narrow, 136), 3, 1), 24, narrow));
  m.output(pointwise(depthwise(pointwise(wide, 616), 3, 2), 72));
  m.output(depthwise(pointwise(narrow, 88), 5, 2));
  m.output(pointwise(depthwise(narrow, 3, 1), 40));
}

/// With weights that are inputs, so that no GPU has another kernel for them.
void define_tiled_products(Model& m, DType type) {
  const Dim rows = m.dynamic("rows", {261, 3});
  m.output(m.add(op::MatMul{true}, {m.input(type, {rows, 2096}), m.input(type, {72, 2096})}));
  m.output(m.add(op::MatMul{}, {m.input(type, {6, rows, 200}), m.input(type, {6, 200, 264})}));
  m.output(m.add(op::MatMul{}, {m.input(type, {3, rows, 77}), m.input(type, {3, 77, 131})}));
  m.output(m.add(op::Conv{padded_window(1, 1)}, {m.input(type, {3, 17, 19, 80}), m.input(type, {136, 3, 3, 80})}));
}

void define_concats(Model& m, DType type) {
  m.tolerance = type == kF16 ? 4e-3 : 2e-5;
  const Dim n = odd_batch(m);
  const Value skip = m.input(type, {n, 14, 10, 24}), small = m.input(type, {n, 7, 5, 64});
  const Value up = m.add(op::ConvTranspose{padded_window(2, 0)}, {small, m.weight(type, {40, 2, 2, 64})});
  const Value filtered = m.add(op::Conv{padded_window(1, 1), 24}, {skip, m.weight(type, {24, 3, 3, 1})});
  m.output(concat(m, {up, rectified(m, skip), filtered}, 3));
  m.output(concat(m, {softmax(m, skip, 3), m.input(type, {n, 14, 10, 3})}, 3));
  const Value joined = concat(m, {skip, m.input(type, {n, 14, 10, 8}), skip}, 3);
  m.output(rectified(m, mul(m, joined, m.weight(type, {56}))));
}

void define_quantized_layers(Model& m, DType type) {
  const Value x = m.input(type, {odd_batch(m), 13, 11, 48});
  const Value real = m.add(op::Dequantize{}, {x, scalar(m, kF32, 0.02), scalar(m, type, 3)});
  m.output(concat(m, {m.add(op::Pool{PoolFn::kMax, {3, 3}, padded_window(1, 1), {0, 0}}, {x}), x}, 3));
  m.output(quantized(m, m.add(op::Pool{PoolFn::kAverage, {2, 2}, padded_window(2, 0), {0, 0}}, {real}), kU8));
  m.output(quantized(m, reduce(m, ReduceFn::kMean, real, {1, 2}, false), kU8));
}

void define_chains(Model& m, DType type) {
  const Dim n = odd_batch(m);
  const Value tokens = m.input(kI64, {n, 9}, {-50, 49}), x = m.input(type, {n, 37, 9, 45});
  m.output(m.add(op::Norm{{2}}, {add(m, gather(m, m.weight(type, {50, 24}), tokens, 0), m.weight(type, {9, 24}))}));
  m.output(rectified(m, to_channels_last(m, x)));
  m.output(cast(m, to_channels_first(m, x), kF64));
}

void define_free_sizes(Model& m, DType type) {
  const Dim n = m.dynamic("n", {2, 3}), rows = m.dynamic("rows", {70, 5}), columns = m.dynamic("columns", {41, 64});
  const Value x = m.input(type, {n, rows, columns}), image = m.input(type, {n, rows, columns, 16});
  m.output(m.add(op::MatMul{true}, {x, x}));
  m.output(m.add(op::MatMul{}, {x, m.input(type, {n, columns, rows})}));
  m.output(m.add(op::MatMul{}, {m.input(type, {n, 3, 1}), m.input(type, {n, 1, 1})}));
  m.output(m.add(op::ScatterElements{1, ScatterFn::kMax},
                 {x, m.input(kI64, {n, 2, columns}, {0, 4}), narrow(m, x, 1, 1, 2)}));
  m.output(m.add(op::Norm{{1}}, {x}));
  m.output(transpose(m, x, {0, 2, 1}));
  m.output(m.add(op::Conv{padded_window(1, 2), 16}, {image, m.weight(type, {16, 5, 5, 1})}));
  m.output(m.add(op::ConvTranspose{padded_window(2, 1)}, {image, m.weight(type, {8, 3, 3, 16})}));
  const Value queries = m.input(type, {n, columns, rows, 16});
  m.output(m.add(op::Attention{0.3}, {queries, queries, queries}));
}

Define in_tf32(void (*define)(Model&, DType), double tolerance) {
  return [=](Model& m) {
    m.config.precision = Precision::kTf32;
    m.tolerance = tolerance;
    define(m, kF32);
  };
}

/// Weights that fill the registers, and more sequences than the GPU takes at once.
void define_wide_recurrence(Model& m, DType type) {
  constexpr std::int64_t kHidden = 512, kWidth = 4 * kHidden;
  const Dim n = m.dynamic("n", {16, 1, 41});
  m.output(m.add(op::Recurrent{RecurrentCell::kLstm},
                 {m.input(kF32, {3, n, 2, kWidth}), m.weight(type, {2, kWidth, kHidden}, {-0.05, 0.05}),
                  m.weight(kF32, {2, kWidth}), m.input(type, {2, n, 2, kHidden})}));
}

}  // namespace

OpCases gpu_layer_cases() {
  OpCases cases;
  cases.add("MergedAttention", {kF16, kBF16, kF32}, define_merged_attention);
  cases.add("AttentionSizes", {kF16, kBF16, kF32}, define_attention_sizes);
  cases.add("MergedAttention_tf32", in_tf32(define_merged_attention, 5e-3));
  cases.add("AttentionSizes_tf32", in_tf32(define_attention_sizes, 5e-3));
  cases.add("LongAttention", {kF16, kBF16}, define_long_attention);
  cases.add("HeadSizes", {kF16, kBF16}, define_head_sizes);
  cases.add("MaskedAttention", {kF16, kF32}, define_masked_attention);
  cases.add("ComputedBiases", {kF16, kF32}, define_computed_biases);
  cases.add("GroupNorms", {kF16, kF32}, define_group_norms);
  cases.add("ShuffledChannels", {kF16, kF32}, define_shuffled_channels);
  cases.add("Excitations", {kF16, kF32}, define_excitations);
  cases.add("Upsampling", {kF16, kF32}, define_upsampling);
  cases.add("DenseBlocks", {kF16}, define_dense_blocks);
  cases.add("RepeatedScatters", {kF32, kF16, kF64, kI32, kU8}, define_repeated_scatters);
  cases.add("ExtremeSums", define_extreme_sums);
  cases.add("ResidualNorms", {kF16, kF32}, define_residual_norms);
  cases.add("LongRows", {kF16, kF32}, define_long_rows);
  cases.add("Depthwise", {kF16, kF32, kU8, kI8}, define_depthwise);
  cases.add("SeparableBlocks", {kF16, kBF16}, define_separable_blocks);
  cases.add("TiledProducts", {kF16, kBF16, kF32, kI8, kU8}, define_tiled_products);
  cases.add("TiledProducts_tf32", in_tf32(define_tiled_products, 2e-3));
  cases.add("Concats", {kF16, kF32}, define_concats);
  cases.add("QuantizedLayers", {kU8, kI8}, define_quantized_layers);
  cases.add("WideRecurrence", {kF16, kF32}, define_wide_recurrence);
  cases.add("Chains", {kF16, kF32}, define_chains);
  cases.add("FreeSizes", {kF16, kF32}, define_free_sizes);
  add_packed_cases(cases);
  return cases;
}

}  // namespace kiln::harness
