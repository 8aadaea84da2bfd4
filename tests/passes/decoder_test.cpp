// The parts of a decoder's attention, as exporters spell them.
#include <algorithm>

#include <cmath>

#include "passes/expect_ops.hpp"

namespace kiln::harness {
namespace {

const Node& attention_in(const Graph& graph) {
  return **std::ranges::find_if(graph.nodes(), [](const Node* node) { return node->op.is<op::Attention>(); });
}

TEST(KeyHeads, AreSharedOnlyWhereNeighboursAreEqual) {
  for (const int new_axis : {1, 2}) {
    const Define define = [&](Model& m) {
      const Dim n = m.dynamic("n", {2, 1}), keys = m.dynamic("keys", {5, 1});
      const auto repeated = [&] {
        const Shape wide = new_axis == 2 ? Shape{n, 2, 3, keys, 8} : Shape{n, 3, 2, keys, 8};
        const Value copies = expand(m, unsqueeze(m, m.input(kF32, {n, 2, keys, 8}), {new_axis}), wide);
        return transpose(m, reshape(m, copies, {n, 6, keys, 8}), {0, 2, 1, 3});
      };
      m.output(m.add(op::Attention{}, {m.input(kF32, {n, 3, 6, 8}), repeated(), repeated()}));
    };
    const Graph graph = optimized(define);
    EXPECT_EQ(attention_in(graph).inputs[1].dim(2), new_axis == 2 ? 2 : 6);
    check("reference", define);
  }
}

TEST(RotaryEmbedding, BecomesOneKernelBesideTheSignsOfItsSines) {
  expect_ops("Binary Slice Map", [](Model& m) {
    const Dim length = m.dynamic("length", {3, 1});
    const Value x = m.input(kF32, {2, length, 4, 8});
    const Value turned = concat(m, {unary(m, UnaryFn::kNeg, narrow(m, x, 3, 4, 4)), narrow(m, x, 3, 0, 4)}, 3);
    const Value straight = mul(m, x, m.input(kF32, {2, length, 1, 8}));
    m.output(add(m, straight, mul(m, turned, m.input(kF32, {2, length, 1, 8}))));
  });
}

TEST(Softcap, JoinsAttentionUnlessAMaskComesFirst) {
  for (const bool masks_first : {false, true}) {
    const Define define = [&](Model& m) {
      const Value q = m.input(kF32, {2, 3, 4, 8}), k = m.input(kF32, {2, 3, 5, 8}), mask = m.input(kF32, {4, 5});
      Value scores = mul(m, m.add(op::MatMul{true}, {q, k}), 3.0);
      if (masks_first) scores = add(m, scores, mask);
      scores = mul(m, unary(m, UnaryFn::kTanh, divide(m, scores, 2.0)), 2.0);
      m.output(matmul(m, softmax(m, masks_first ? scores : add(m, scores, mask), 3), k));
    };
    EXPECT_EQ(working_ops(optimized(define)).find("Attention") == std::string::npos, masks_first);
    check("reference", define);
  }
}

TEST(CausalMasks, AreFoundBesideAWindowAndPadding) {
  const Define define = [](Model& m) {
    const Dim length = m.dynamic("length", {6, 1});
    const Value x = m.input(kF32, {2, length, 2, 4});
    const Value key = m.add(op::Iota{length}), query = unsqueeze(m, key, {1});
    const Value near =
        binary(m, BinaryFn::kAnd, less_than(m, sub(m, query, 3.0), key), binary(m, BinaryFn::kLessEqual, key, query));
    const Value seen = binary(m, BinaryFn::kAnd, near, m.input(kBool, {2, 1, 1, length}));
    const Value bias = where(m, seen, scalar(m, kF32, 0), scalar(m, kF32, -HUGE_VAL));
    m.output(m.add(op::Attention{.zero_hidden = true}, {x, x, x, bias}));
  };
  const Graph graph = optimized(define);
  EXPECT_TRUE(attention_in(graph).op.as<op::Attention>()->causal);
  check("reference", define);
}

}  // namespace
}  // namespace kiln::harness
