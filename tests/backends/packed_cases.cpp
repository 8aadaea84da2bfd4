#include "backends/op_suite.hpp"
#include "support/numeric.hpp"

namespace kiln::harness {

Value packed_weight(Model& m, const op::Unpack& unpack, std::int64_t rows, DType scales, std::optional<DType> zeros) {
  const std::int64_t blocks = ceil_div(unpack.depth, unpack.block);
  const double levels = 1 << unpack.bits;
  std::vector<Value> operands = {m.weight(kU8, {rows, blocks * unpack.block * unpack.bits / 8}),
                                 m.weight(scales, {rows, blocks}, {-1 / levels, 1 / levels})};
  if (zeros) operands.push_back(m.weight(*zeros, {rows, blocks}, {0, levels - 1}));
  return m.add(unpack, operands);
}

namespace {

Program gated_epilogue(DType type) {
  Program p;
  const int sums = p.input(0, kF32), biased = p.binary(BinaryFn::kAdd, sums, p.input(1, type));
  p.cast(p.binary(BinaryFn::kMul, biased, p.unary(UnaryFn::kSigmoid, biased)), type);
  return p;
}

void define_packed_products(Model& m, DType type) {
  // A kernel may keep the digits that the reference rounds off each weight.
  if (is_half(type)) m.tolerance = type == kF16 ? 3e-3 : 2.4e-2;
  const Dim rows = m.dynamic("rows", {1, 37, 0, 3, 8, 13});
  const auto multiply = [&](int bits, std::int64_t block, std::int64_t depth, std::int64_t cols, DType scales,
                            std::optional<DType> zeros) {
    const Value weights = packed_weight(m, {bits, block, depth, type}, cols, scales, zeros);
    m.output(m.add(op::MatMul{true}, {m.input(type, {rows, depth}), weights}));
  };
  multiply(4, 32, 160, 131, kBF16, kU8);
  multiply(4, 128, 320, 64, type, {});
  multiply(8, 32, 176, 100, kBF16, {});
  multiply(8, 16, 128, 130, type, kU8);
  multiply(4, 16, 45, 7, kF32, kF32);
  multiply(2, 64, 70, 33, type, kU8);
  const Value x = narrow(m, m.input(type, {2, rows, 264}), 2, 8, 256);
  m.output(m.add(op::MatMul{true, gated_epilogue(type)},
                 {x, packed_weight(m, {4, 32, 256, type}, 72, type, kU8), m.weight(type, {72})}));
}

void define_packed_tables(Model& m, DType type) {
  const Value ids = m.input(kI64, {odd_batch(m), 2}, {-70, 69});
  const Value tied = packed_weight(m, {4, 32, 48, type}, 70, kBF16, kU8);
  m.output(gather(m, tied, ids, 0));
  m.output(m.add(op::MatMul{true}, {m.input(type, {1, 48}), tied}));
  m.output(gather(m, packed_weight(m, {8, 16, 21, type}, 70, type, {}), ids, 0));
  m.output(m.add(op::Unpack{4, 16, 20, type}, {m.input(kU8, {3, 16}), m.input(type, {3, 2})}));
  const Value halves = m.weight(type, {70, 40});
  m.output(gather(m, halves, ids, 0));
  m.output(m.add(op::MatMul{true}, {m.input(type, {2, 40}), halves}));
  if (is_half(type)) m.tolerance = type == kF16 ? 3e-3 : 2.4e-2;
}

/// As in a decoder: norms before the products, and a residual after one.
void define_few_rows(Model& m, DType type) {
  if (is_half(type)) m.tolerance = type == kF16 ? 4e-3 : 3.2e-2;
  const Value x = m.input(type, {m.dynamic("rows", {1, 2, 3, 7, 16, 40}), 1184}, {-1, 3});
  const Value rms = m.add(op::Norm{{1}, 1e-5, true}, {x, m.weight(type, {1184})});
  m.output(m.add(op::MatMul{}, {rms, m.weight(type, {1184, 200})}));
  m.output(m.add(op::MatMul{true}, {rms, packed_weight(m, {4, 32, 1184, type}, 4100, kBF16, kU8)}));
  const Value layer = m.add(op::Norm{{1}}, {x, m.weight(type, {1184}), m.weight(type, {1184})});
  m.output(m.add(op::MatMul{true}, {layer, m.weight(type, {77, 1184})}));
  const Value deep = m.input(type, {x.dim(0), 4104});
  m.output(add(m, m.add(op::MatMul{true}, {deep, m.weight(type, {48, 4104})}), m.input(type, {x.dim(0), 48})));
  m.output(m.add(op::MatMul{}, {m.input(type, {5, 136}), m.weight(type, {136, 150})}));
}

}  // namespace

void add_packed_cases(OpCases& cases) {
  cases.add("PackedProducts", {kF32, kF16, kBF16}, define_packed_products);
  cases.add("PackedTables", {kF32, kF16}, define_packed_tables);
  cases.add("FewRows", {kF32, kF16, kBF16}, define_few_rows);
}

}  // namespace kiln::harness
