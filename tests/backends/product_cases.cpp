#include "backends/op_suite.hpp"

namespace kiln::harness {
namespace {

/// Relu(sums + operand 2 + operand 3), as `type`.
Program residual_epilogue(DType type) {
  Program p;
  const int sums = p.input(0, accumulator_type(type)), biased = p.binary(BinaryFn::kAdd, sums, p.input(1, type));
  p.cast(p.unary(UnaryFn::kRelu, p.binary(BinaryFn::kAdd, biased, p.input(2, type))), type);
  return p;
}

/// Saturate(sums * operand 2), as int8.
Program requantizing_epilogue() {
  Program p;
  const int sums = p.cast(p.input(0, kI32), kF32);
  p.saturate(p.binary(BinaryFn::kMul, sums, p.input(1, kF32)), kI8);
  return p;
}

Window square_window(std::int64_t stride, std::int64_t pad, std::int64_t dilation = 1) {
  return {{stride, stride}, {dilation, dilation}, {pad, pad}, {pad, pad}};
}

Value odd_images(Model& m, DType type, std::int64_t channels) {
  const Dim n = odd_batch(m), height = m.dynamic("height", {9, 5, 6});
  return m.input(type, {n, height, 11, channels});
}

void define_odd_conv(Model& m, DType type) {
  const Value x = odd_images(m, type, 3);
  m.output(m.add(op::Conv{square_window(2, 3)}, {x, m.weight(type, {17, 7, 7, 3})}));
  m.output(m.add(op::Conv{{{1, 2}, {2, 1}, {0, 1}, {2, 0}}}, {x, m.weight(type, {5, 3, 2, 3})}));
  m.output(m.add(op::Conv{square_window(1, 2)}, {x, m.weight(type, {1, 1, 1, 3})}));
  m.output(m.add(op::Conv{square_window(1, 0)}, {x, m.input(type, {2, 3, 3, 3})}));
  Window same = square_window(2, 0);
  pad_same(same, x, {3, 3});
  m.output(m.add(op::Conv{same}, {x, m.weight(type, {4, 3, 3, 3})}));
}

void define_wide_conv(Model& m, DType type) {
  const Value x = odd_images(m, type, 64), bias = m.weight(type, {64});
  m.output(m.add(op::Conv{square_window(1, 1), 1, 0, residual_epilogue(type)},
                 {x, m.weight(type, {64, 3, 3, 64}), bias, x}));
  m.output(m.add(op::Conv{square_window(1, 0)}, {x, m.weight(type, {72, 1, 1, 64})}));
  m.output(m.add(op::Conv{square_window(2, 0)}, {x, m.weight(type, {128, 1, 1, 64})}));
}

void define_grouped_conv(Model& m, DType type) {
  const Value x = odd_images(m, type, 18), bias = m.weight(type, {18});
  m.output(m.add(op::Conv{square_window(1, 1), 18, 0, residual_epilogue(type)},
                 {x, m.weight(type, {18, 3, 3, 1}), bias, x}));
  m.output(m.add(op::Conv{square_window(2, 4, 2), 18}, {x, m.weight(type, {36, 5, 5, 1})}));
  m.output(m.add(op::Conv{square_window(1, 1), 3}, {x, m.weight(type, {15, 3, 3, 6})}));
}

void define_conv_ranks(Model& m, DType type) {
  const Dim n = odd_batch(m);
  const Value line = m.input(type, {n, 23, 8}), volume = m.input(type, {n, 4, 5, 3, 2});
  m.output(m.add(op::Conv{{{2}, {3}, {1}, {4}}}, {line, m.weight(type, {9, 3, 8})}));
  m.output(m.add(op::Conv{{{1, 2, 1}, {1, 1, 1}, {1, 0, 1}, {1, 1, 0}}}, {volume, m.weight(type, {3, 3, 2, 2, 2})}));
}

void define_integer_products(Model& m, DType type) {
  const Value x = odd_images(m, type, 32), filters = m.weight(kI8, {19, 3, 3, 32}), matrix = m.weight(kI8, {32, 19});
  const Value scales = m.weight(kF32, {19}, {1e-4, 1e-3});
  m.output(m.add(op::Conv{square_window(1, 1), 1, 5}, {x, filters}));
  m.output(m.add(op::Conv{square_window(2, 1), 1, 0, requantizing_epilogue()}, {x, filters, scales}));
  m.output(m.add(op::Conv{square_window(1, 1), 32, 3}, {x, m.weight(kI8, {32, 3, 3, 1})}));
  m.output(m.add(op::MatMul{}, {x, matrix}));
  m.output(m.add(op::MatMul{false, requantizing_epilogue()}, {x, matrix, scales}));
  m.output(m.add(op::MatMul{true}, {x, m.input(kU8, {5, 32})}));
}

/// What calibration makes of products that have no matrix of weights on their right.
void define_integer_batches(Model& m, DType type) {
  const Dim n = m.dynamic("n", {1, 3});
  const Value x = m.input(type, {n, 48, 64}), y = m.input(type, {n, 48, 64}), scale = m.weight(kF32, {}, {1e-4, 1e-3});
  const Program epilogue = requantizing_epilogue();
  m.output(m.add(op::MatMul{true, epilogue}, {x, y, scale}));
  m.output(m.add(op::MatMul{false, epilogue}, {m.input(kU8, {n, 40, 48}), y, scale}));
  m.output(m.add(op::MatMul{false, epilogue}, {m.weight(kI8, {40, 48}), x, m.weight(kF32, {40, 1}, {1e-4, 1e-3})}));
  m.output(m.add(op::MatMul{false, epilogue}, {m.input(type, {n, 1, 48, 64}), m.weight(kI8, {3, 64, 32}),
                                               m.weight(kF32, {3, 1, 32}, {1e-4, 1e-3})}));
  m.output(m.add(op::Conv{square_window(1, 1), 1, 0, epilogue},
                 {m.input(type, {n, 8, 8, 16}), m.input(type, {8, 3, 3, 16}), scale}));
}

/// What an FP8 build makes. The operands are small whole numbers, so that the sums are exact even in the 13 bits that
/// tensor cores keep of them, and round one way.
void define_fp8_products(Model& m, DType type) {
  constexpr DType kFp8 = DType::kFloat8E4M3FN;
  const auto whole_numbers = [&](const Ints& shape, Range range) {
    return random_tensor(kI8, shape, range).cast(kF32);
  };
  const auto weight = [&](const Ints& shape) { return m.literal(whole_numbers(shape, {-2, 2}).cast(kFp8)); };
  Program scaled, rounded;
  const int sums = scaled.input(0, kF32), real = scaled.binary(BinaryFn::kMul, sums, scaled.input(1, kF32));
  rounded = scaled;
  scaled.cast(real, type);
  rounded.cast(real, kFp8);
  const auto scales = [&](std::int64_t count) { return m.weight(kF32, {count}, {0.05, 0.2}); };

  const Value x = cast(m, unary(m, UnaryFn::kRound, odd_images(m, type, 32)), kFp8);
  const Value y = m.add(op::Conv{square_window(2, 1), 1, 0, rounded},
                        {x, weight({48, 3, 3, 32}), m.literal(whole_numbers({48}, {1, 3}))});
  m.output(cast(m, y, type));
  m.output(m.add(op::MatMul{true, scaled}, {y, weight({19, 48}), scales(19)}));
  m.output(m.add(op::Conv{square_window(1, 1), 32, 0, scaled}, {x, m.weight(kFp8, {32, 3, 3, 1}), scales(32)}));
  m.output(m.add(op::MatMul{}, {x, weight({32, 64})}));
  m.output(m.add(op::MatMul{true, scaled}, {x, x, scales(1)}));
}

void define_conv_transpose(Model& m, DType type) {
  const Value x = odd_images(m, type, 8);
  m.output(m.add(op::ConvTranspose{square_window(2, 0)}, {x, m.weight(type, {16, 2, 2, 8})}));
  m.output(m.add(op::ConvTranspose{{{2, 3}, {1, 2}, {1, 0}, {0, -1}}, 2}, {x, m.weight(type, {6, 3, 2, 4})}));
  const Value filters = m.weight(type, {8, 3, 3, 1}), bias = m.weight(type, {8});
  m.output(m.add(op::ConvTranspose{square_window(1, 1), 8, residual_epilogue(type)}, {x, filters, bias, x}));
}

void define_matmul(Model& m, DType type) {
  const Dim rows = m.dynamic("rows", {37, 1, 0, 130});
  const Value x = m.input(type, {2, rows, 64}), odd = m.input(type, {rows, 13});
  const Value weights = m.weight(type, {64, 64}), bias = m.weight(type, {64});
  m.output(m.add(op::MatMul{false, residual_epilogue(type)}, {x, weights, bias, x}));
  m.output(m.add(op::MatMul{true}, {x, m.weight(type, {1, 64})}));
  m.output(m.add(op::MatMul{}, {odd, m.weight(type, {13, 35})}));
  m.output(m.add(op::MatMul{true}, {x, x}));
  m.output(m.add(op::MatMul{}, {transpose(m, odd, {1, 0}), x}));
  m.output(m.add(op::MatMul{true}, {m.weight(type, {3, 1, 5, 64}), x}));
}

}  // namespace

void add_product_cases(OpCases& cases) {
  cases.add("ConvOdd", {kF32, kF16, kBF16, kF64}, define_odd_conv);
  cases.add("ConvWide", {kF32, kF16, kBF16}, define_wide_conv);
  cases.add("ConvGrouped", {kF32, kF16}, define_grouped_conv);
  cases.add("ConvRanks", {kF32, kF16}, define_conv_ranks);
  cases.add("ConvTranspose", {kF32, kF16}, define_conv_transpose);
  cases.add("MatMul", {kF32, kF16, kBF16, kF64, kI32, kI64}, define_matmul);
  cases.add("IntegerProducts", {kI8, kU8}, define_integer_products);
  cases.add("IntegerBatches", {kI8, kU8}, define_integer_batches);
  cases.add("Fp8Products", {kF32, kF16}, define_fp8_products);
}

}  // namespace kiln::harness
