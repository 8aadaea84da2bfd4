#include <cmath>

#include "passes/expect_ops.hpp"

namespace kiln::harness {
namespace {

/// 0, 1, ... along one axis of a tensor of rank 4.
Value counting(Model& m, const Dim& count, int axis) { return along_axis(m, m.add(op::Iota{count}), axis, 4); }

TEST(Gathers, OfCountedPositionsAreViews) {
  expect_ops("Slice", [](Model& m) {
    const Value x = m.input(kF32, {m.dynamic("n", {3, 1}), m.dynamic("length", {5, 4, 7})});
    const Value indices = add(m, counting(m, 4, 3), mul(m, counting(m, x.dim(0), 0), dim_scalar(m, x.dim(1))));
    m.output(gather(m, reshape(m, x, {x.dim(0) * x.dim(1)}), indices, 0));
  });
  expect_ops("Slice", [](Model& m) {
    const Value x = m.input(kF32, {m.dynamic("n", {3, 1}), 6, 2});
    const Shape grid = {x.dim(0), 1, 4, 1};
    const Value rows = expand(m, counting(m, x.dim(0), 0), grid);
    m.output(m.add(op::GatherND{}, {x, concat(m, {rows, expand(m, add(m, counting(m, 4, 2), 1.0), grid)}, 3)}));
  });
  expect_ops("Slice", [](Model& m) {
    m.output(gather(m, m.input(kF32, {2, m.dynamic("length", {3, 1})}), scalar(m, kI64, -1), 1));
  });
}

TEST(Gathers, OfOtherPositionsStay) {
  for (const Ints& indices : {Ints{0, 2, 4}, Ints{2, 1, 0}, Ints{-1, 0, 1}}) {
    expect_ops("Gather", [&](Model& m) {
      m.output(gather(m, m.input(kF32, {5, 2}), m.literal(Tensor::from_ints(kI64, {3}, indices)), 0));
    });
  }
}

TEST(Gathers, StillRefuseAnIndexOutOfRange) {
  const Engine engine = build_on(
      "reference", [](Model& m) { m.output(gather(m, m.input(kF32, {m.dynamic("n", {4})}), scalar(m, kI64, 2), 0)); });
  const Tensor two = Tensor::zeros(kF32, {2});
  EXPECT_THROW(engine.run(std::vector{two.view()}), ValueError);
}

TEST(CausalMasks, AreFoundOnlyOnTheDiagonal) {
  for (const double shift : {0, 1}) {
    for (const bool padded : {false, true}) {
      const Define define = [&](Model& m) {
        const Dim queries = m.dynamic("queries", {3, 1}), past = m.dynamic("past", {2, 0});
        const Value q = m.input(kF32, {2, queries, 2, 4}), cached = m.input(kF32, {2, past, 2, 4});
        const Value k = concat(m, {cached, q}, 1);
        const Value last_seen = add(m, add(m, counting(m, queries, 2), dim_scalar(m, past)), shift);
        Value seen = binary(m, BinaryFn::kLessEqual, counting(m, k.dim(1), 3), last_seen);
        if (padded) seen = binary(m, BinaryFn::kAnd, seen, less_than(m, counting(m, k.dim(1), 3), 4.0));
        const Value bias = where(m, seen, scalar(m, kF32, 0), scalar(m, kF32, -HUGE_VAL));
        m.output(m.add(op::Attention{}, {q, k, k, bias}));
      };
      const Graph graph = optimized(define);
      const Node& attention = graph.outputs()[0].value.node();
      EXPECT_EQ(attention.op.as<op::Attention>()->causal, shift == 0);
      EXPECT_EQ(attention.inputs.size(), shift == 0 && !padded ? 3U : 4U);
      check("reference", define);
    }
  }
}

TEST(Slices, MoveAheadOfWorkOnRows) {
  const Define define = [](Model& m) {
    const Value x = m.input(kF32, {m.dynamic("n", {2, 1}), 5, 8});
    const Value heads = reshape(m, x, {x.dim(0), 5, 2, 4});
    const Value mixed = m.add(op::Attention{}, {heads, heads, heads, m.weight(kF32, {5, 5})});
    const Value y = add(m, dense_layer(m, reshape(m, mixed, x.shape()), 8), x);
    m.output(narrow(m, add(m, dense_layer(m, m.add(op::Norm{{2}}, {y}), 8), y), 1, 3, 1));
  };
  for (const Graph graph = optimized(define); const Node* node : graph.nodes()) {
    if (node->inputs.empty() || node->op.is<op::Reshape>() || node->op.is<op::Slice>()) continue;
    EXPECT_EQ(node->output().dim(1), 1) << to_string(graph);
  }
  check("reference", define);
}

TEST(Gates, ALayerWhoseHalvesGateEachOtherIsSplitUnlessItHasFewRows) {
  for (const std::int64_t rows : {40, 2}) {
    expect_ops(rows > 16 ? "MatMul MatMul" : "MatMul Slice Slice Map", [&](Model& m) {
      const std::vector<Value> halves = split(m, dense_layer(m, m.input(kF32, {rows, 8}), 12), 1, {6, 6});
      m.output(mul(m, unary(m, UnaryFn::kGelu, halves[1]), halves[0]));
    });
  }
}

TEST(Slices, OfNothingFromOneRowStayEmpty) {
  check("reference", [](Model& m) { m.output(narrow(m, unary(m, UnaryFn::kSin, m.input(kF32, {1, 5})), 0, 0, 0)); });
}

TEST(Slices, StayBehindWorkAcrossRows) {
  expect_ops("Norm Slice",
             [](Model& m) { m.output(narrow(m, m.add(op::Norm{{0, 1}}, {m.input(kF32, {4, 3})}), 0, 1, 1)); });
  expect_ops("Unary Slice Slice", [](Model& m) {
    const Value y = unary(m, UnaryFn::kTanh, m.input(kF32, {4, 3}));
    m.output(narrow(m, y, 0, 1, 1));
    m.output(narrow(m, y, 0, 2, 1));
  });
}

TEST(Slices, ThatAreJoinedAgainVanish) {
  for (const bool in_order : {true, false}) {
    expect_ops(in_order ? "Concat" : "Slice Slice Concat", [&](Model& m) {
      const Value x = m.input(kF32, {2, 6});
      const std::vector<Value> parts = split(m, x, 1, {2, 4});
      m.output(concat(m, {parts[in_order ? 0 : 1], parts[in_order ? 1 : 0], x}, 1));
    });
  }
}

}  // namespace
}  // namespace kiln::harness
