#include "backends/op_suite.hpp"

namespace kiln::harness {
namespace {

void define_views(Model& m, DType type) {
  const Dim n = odd_batch(m);
  const Value x = m.input(type, {n, 5, 1, 37});
  m.output(reshape(m, x, {n * 5, 37}));
  m.output(transpose(m, x, {0, 2, 3, 1}));
  m.output(flatten(m, transpose(m, x, {3, 1, 2, 0}), 2));
  m.output(expand(m, x, {2, n, 5, 3, 37}));
  m.output(slice(m, slice(m, x, 3, 2, -1, 3), 1, {}, {}, -2));
  m.output(slice(m, x, 0, 1, {}));
  m.output(slice(m, x, 1, 4, 2));
  m.tolerance = 0;
}

void define_concat(Model& m, DType type) {
  const Dim n = odd_batch(m), length = m.dynamic("length", {2, 0, 5});
  const Value x = m.input(type, {n, 3, 7}), y = m.input(type, {n, length, 7});
  m.output(concat(m, {x, y, x}, 1));
  m.output(concat(m, {x, m.weight(type, {1, 3, 7})}, 0));
  m.output(concat(m, {narrow(m, x, 2, 1, 1), x}, 2));
  m.tolerance = 0;
}

void define_pad(Model& m, DType type) {
  const Dim n = odd_batch(m);
  const Value x = m.input(type, {n, 4, 5, 3}), fill = m.input(type, {});
  using enum PadMode;
  for (const PadMode mode : {kConstant, kEdge, kReflect, kSymmetric, kWrap}) {
    m.output(m.add(op::Pad{mode, {0, 2, 0, 1}, {0, 3, 4, 0}}, {x, fill}));
    m.output(m.add(op::Pad{mode, {0, -1, 2, 0}, {0, 2, -1, 0}}, {x, fill}));
  }
  m.output(m.add(op::Pad{kConstant, {1, 0, n, 0}, {0, 0, 0, 0}}, {x, fill}));
  m.tolerance = 0;
}

void define_gathers(Model& m, DType type) {
  const Dim n = odd_batch(m);
  const Value x = m.input(type, {5, 6, 19});
  for (const DType index : {kI32, kI64}) {
    const Value positions = m.input(index, {n, 2}, {-5, 4});
    for (int axis = 0; axis < 3; ++axis) m.output(m.add(op::Gather{axis}, {x, positions}));
    m.output(m.add(op::GatherND{}, {x, positions}));
    m.output(m.add(op::GatherElements{1}, {x, m.input(index, {4, n, 19}, {-6, 5})}));
  }
  m.output(m.add(op::Gather{0}, {m.weight(type, {11, 24}), m.input(kI64, {}, {0, 10})}));
  m.output(m.add(op::GatherND{1}, {x, m.input(kI64, {5, n, 1}, {0, 5})}));
  m.tolerance = 0;
}

void define_scatters(Model& m, DType type) {
  const Value x = m.input(type, {4, 5}), updates = m.input(type, {3, 2}), rows = m.input(type, {3, 5});
  using enum ScatterFn;
  for (const ScatterFn fn : {kReplace, kAdd, kMul, kMin, kMax}) {
    // Only a reduction says what comes of two updates to one element.
    const std::int64_t repeat = fn == kReplace ? 2 : 0;
    const Value elements = m.input(Tensor::from_ints(kI64, {3, 2}, {0, -1, 3, 1, repeat, 0}));
    m.output(m.add(op::ScatterElements{1, fn}, {x, elements, updates}));
    m.output(m.add(op::ScatterND{fn}, {x, m.input(Tensor::from_ints(kI32, {3, 1}, {0, -1, repeat})), rows}));
  }
  const Value no_rows = m.input(kI64, {0, 1});
  m.output(m.add(op::ScatterND{}, {x, no_rows, m.input(type, {0, 5})}));
}

void define_sizes(Model& m) {
  const Dim n = odd_batch(m);
  const Value x = m.input(kF32, {n, 2});
  m.output(dims_tensor(m, {n, n * 2 + 1, 7}));
  m.output(dims_tensor(m, {n}, kI32));
  m.output(mul(m, x, unsqueeze(m, cast(m, m.add(op::Iota{n}), kF32), {1})));
  m.output(m.add(op::Iota{m.dims(m.input(kI64, {1}, {0, 300}), 0)[0]}));
}

void define_bit_cast(Model& m) {
  const Dim n = m.dynamic("n", {300, 1, 0});
  m.output(m.add(op::BitCast{kI32}, {transpose(m, m.input(kF32, {n, 3}), {1, 0})}));
  m.output(m.add(op::BitCast{DType::kInt16}, {m.input(kF16, {n})}));
  m.output(m.add(op::BitCast{kF64}, {m.input(kI64, {n})}));
}

}  // namespace

void add_movement_cases(OpCases& cases) {
  cases.add("BitCast", define_bit_cast);
  cases.add("Views", {kF32, kF16, kI64, kU8}, define_views);
  cases.add("Concat", {kF32, kF16, kI64, kBool}, define_concat);
  cases.add("Pad", {kF32, kF16, kI64, kI8}, define_pad);
  cases.add("Gather", {kF32, kF16, kI64, kBool}, define_gathers);
  cases.add("Scatter", {kF32, kF16, kI64}, define_scatters);
  cases.add("Sizes", define_sizes);
  cases.add("NonZero", {kF32, kBool}, [](Model& m, DType type) {
    const Value x = m.input(type, {odd_batch(m), 7});
    const Value found = m.add(op::NonZero{m.fresh_symbol("count")}, {is_float(type) ? maximum(m, x, 0.0) : x});
    m.output(m.add(op::GatherND{}, {x, transpose(m, found, {1, 0})}));
    m.output(found);
  });
}

}  // namespace kiln::harness
