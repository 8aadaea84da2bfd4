#include <cmath>

#include "backends/op_suite.hpp"
#include "ir/recurrence.hpp"

namespace kiln::harness {
namespace {

void define_reduce(Model& m, DType type) {
  const Value x = m.input(type, {odd_batch(m), 5, 1, 67});
  using enum ReduceFn;
  for (const ReduceFn fn : {kSum, kMean, kMin, kMax}) {
    for (const Ints& axes : std::vector<Ints>{{3}, {1}, {0}, {1, 2}, {0, 3}, {0, 1, 2, 3}}) {
      m.output(reduce(m, fn, x, axes, true));
    }
  }
  m.output(reduce(m, kProd, x, {1}, false));
  m.output(reduce(m, kSum, m.input(type, {2, 9001}, {0, 1}), {1}, false));
}

void define_nan_reductions(Model& m) {
  const Value x =
      m.input(Tensor::from_doubles(kF32, {3, 4}, {1, NAN, 3, NAN, 2, 2, -1, -1, -INFINITY, 0, INFINITY, 5}));
  for (const ReduceFn fn : {ReduceFn::kMin, ReduceFn::kMax, ReduceFn::kSum}) m.output(reduce(m, fn, x, {1}, true));
  for (const int flags : {0, 1, 2, 3}) m.output(m.add(op::ArgReduce{1, flags / 2 == 1, flags % 2 == 1}, {x}));
}

void define_ranking(Model& m, DType type) {
  // Whole numbers from a small range, so that there are ties.
  const Dim length = m.dynamic("length", {70, 3, 300});
  const Value x = cast(m, m.input(kI32, {odd_batch(m), length, 3}, {0, 40}), type);
  for (const int axis : {1, 2}) {
    for (const bool largest : {true, false}) {
      m.output(m.add(op::ArgReduce{axis, largest, !largest}, {x}));
      for (const Value result : m.add_multi(op::TopK{axis, largest ? Dim(2) : x.dim(axis), largest}, {x}))
        m.output(result);
    }
  }
}

void define_cumulate(Model& m, DType type) {
  const Value x = m.input(type, {odd_batch(m), 4, 70}, {-2, 2});
  for (const int flags : {0, 1, 2, 3})
    m.output(m.add(op::Cumulate{ReduceFn::kSum, 2, flags / 2 == 1, flags % 2 == 1}, {x}));
  m.output(m.add(op::Cumulate{ReduceFn::kSum, 0}, {x}));
  m.output(m.add(op::Cumulate{ReduceFn::kProd, 1, true}, {x}));
}

void define_softmax(Model& m, DType type) {
  const Value x = m.input(type, {odd_batch(m), 3, m.dynamic("length", {131, 1, 7, 2100})}, {-30, 30});
  for (const int axis : {1, 2}) {
    for (const bool log : {false, true}) m.output(softmax(m, x, axis, log));
  }
  m.output(softmax(m, m.input(Tensor::from_doubles(type, {3}, {1e4, -INFINITY, 1e4})), 0));
}

void define_norm(Model& m, DType type) {
  const Value x = m.input(type, {odd_batch(m), 5, 4, 67}, {2, 6}), scale = m.weight(type, {67}),
              bias = m.weight(kF32, {67});
  m.output(m.add(op::Norm{{3}}, {x, scale, bias}));
  m.output(m.add(op::Norm{{3}, 1e-6, true}, {x, scale}));
  m.output(m.add(op::Norm{{2, 3}}, {x}));
  const Value kept = unary(m, UnaryFn::kNeg, x);
  m.output(kept);
  m.output(m.add(op::Norm{{3}}, {kept, scale, kept}));
  m.output(m.add(op::Norm{{1, 2}}, {x, scale, bias}));
  m.output(m.add(op::Norm{{1, 3}, 0.1}, {x, m.weight(type, {4, 1}), m.input(type, {5, 4, 67})}));
  m.output(m.add(op::Norm{{1}}, {m.input(type, {2, 1})}));
}

void define_attention(Model& m, DType type) {
  const Dim n = m.dynamic("n", {2, 1, 0, 1}), queries = m.dynamic("queries", {19, 1, 3, 70});
  const Dim keys = m.dynamic("keys", {67, 1, 3, 70});
  for (const std::int64_t depth : {32, 5}) {
    const std::int64_t key_heads = depth == 32 ? 4 : 2;
    const Value q = m.input(type, {n, queries, 4, depth}), k = m.input(type, {n, keys, key_heads, depth});
    const Value v = m.input(type, {n, keys, key_heads, depth == 32 ? 32 : 7});
    m.output(m.add(op::Attention{0.7}, {q, k, v}));
    m.output(m.add(op::Attention{0.3, true}, {q, k, v}));
    m.output(m.add(op::Attention{0.3}, {q, k, v, m.input(kF32, {n, 1, 1, keys}, {-5, 5})}));
    m.output(m.add(op::Attention{1}, {q, k, v, m.input(type, {4, queries, keys})}));
    m.output(m.add(op::Attention{.scale = 2, .causal = true, .softcap = 1.5}, {q, k, v}));
    m.output(m.add(op::Attention{.scale = 2, .softcap = 1.5}, {q, k, v, m.input(kF32, {n, 1, 1, keys}, {-5, 5})}));
  }
}

void define_hidden_rows(Model& m, DType type) {
  const Value q = m.input(type, {1, 2, 1, 16}), kv = m.input(type, {1, 3, 1, 16});
  const Value bias = m.input(Tensor::from_doubles(type, {2, 3}, {-INFINITY, -INFINITY, -INFINITY, -INFINITY, 0, 1}));
  for (const bool zero_hidden : {false, true}) m.output(m.add(op::Attention{1, false, zero_hidden}, {q, kv, kv, bias}));
}

void define_recurrent(Model& m, DType type) {
  const Dim n = m.dynamic("n", {11, 1, 0, 2}), steps = m.dynamic("steps", {7, 1, 3, 0});
  using enum RecurrentCell;
  for (const RecurrentCell cell : {kTanh, kRelu, kGru, kLstm}) {
    for (const std::int64_t hidden : {5, 72}) {
      const std::int64_t directions = hidden == 5 ? 1 : 2, width = gate_count(cell) * hidden;
      std::vector<Value> operands = {
          m.input(type, {steps, n, directions, width}), m.weight(type, {directions, width, hidden}, {-0.1, 0.1}),
          m.weight(type, {directions, width}), m.input(type, {state_count(cell), n, directions, hidden})};
      if (cell != kTanh) operands.push_back(m.input(kI64, {n}, {0, 9}));
      m.output(m.add(op::Recurrent{cell, cell == kGru}, operands));
    }
  }
}

}  // namespace

void add_reduction_cases(OpCases& cases) {
  cases.add("Reduce", {kF32, kF16, kF64, kI32, kI64}, define_reduce);
  cases.add("ReduceBools", [](Model& m) {
    const Value x = m.input(kBool, {odd_batch(m), 30});
    for (const ReduceFn fn : {ReduceFn::kMin, ReduceFn::kMax}) m.output(reduce(m, fn, x, {0}, true));
  });
  cases.add("ReduceNan", define_nan_reductions);
  cases.add("ArgReduceAndTopK", {kF32, kF16, kI64, kU8}, define_ranking);
  cases.add("Cumulate", {kF32, kF16, kI64}, define_cumulate);
  cases.add("Softmax", {kF32, kF16, kBF16, kF64}, define_softmax);
  cases.add("Norm", {kF32, kF16, kBF16, kF64}, define_norm);
  cases.add("Attention", {kF32, kF16, kBF16}, define_attention);
  cases.add("Recurrent", {kF32, kF16, kBF16}, define_recurrent);
  cases.add("AttentionHiddenRows", {kF32, kF16}, define_hidden_rows);
}

}  // namespace kiln::harness
