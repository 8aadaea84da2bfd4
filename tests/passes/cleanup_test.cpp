#include <cmath>

#include "passes/expect_ops.hpp"

namespace kiln::harness {
namespace {

TEST(Cleanup, DropsDeadNodesAndIdentities) {
  expect_ops("Unary", [](Model& m) {
    const Value x = m.input(kF32, {3});
    softmax(m, x, 0);
    m.output(maximum(m, add(m, mul(m, x, 1.0), 0.0), 0.0));
  });
}

TEST(Cleanup, FoldsWithinItsBudget) {
  expect_ops("Binary", [](Model& m) { m.output(add(m, m.input(kF32, {3}), softmax(m, m.weight(kF32, {3}), 0))); });
  const Graph large = optimized([](Model& m) { m.output(expand(m, m.weight(kF32, {3}), {1 << 20, 3})); });
  EXPECT_EQ(working_ops(large), "Expand");
}

TEST(Cleanup, MergesOnlyEqualNodes) {
  expect_ops("Softmax Softmax Concat", [](Model& m) {
    const Value x = m.input(kF32, {3, 3});
    const Value first = softmax(m, x, 0), second = softmax(m, x, 1);
    m.output(concat(m, {first, second, softmax(m, x, 0)}, 0));
  });
}

TEST(Cleanup, KeepsWeightsApartWhateverTheirValues) {
  const Graph graph = optimized([](Model& m) {
    const Value x = m.input(kF32, {3});
    const Tensor one = Tensor::from_doubles(kF32, {}, {1});
    m.output(mul(m, x, m.weight("a", one)));
    m.output(mul(m, x, m.weight("b", one)));
  });
  EXPECT_EQ(working_ops(graph), "Binary Binary");
  EXPECT_TRUE(graph.pinned_params().empty());
}

TEST(Cleanup, PinsAWeightWhoseValueItUsed) {
  const Graph graph = optimized([](Model& m) {
    m.output(binary(m, BinaryFn::kPow, m.input(kF32, {3}), m.weight("two", Tensor::from_doubles(kF32, {}, {2}))));
  });
  EXPECT_EQ(graph.pinned_params(), std::vector<std::string>{"two"});
}

TEST(Cleanup, CancelsTransposesAcrossReshapes) {
  expect_ops("", [](Model& m) {
    const Dim n = m.dynamic("n", {2, 1, 0});
    const Value planes = transpose(m, m.input(kF32, {n, 4, 5, 3}), {0, 3, 1, 2});
    m.output(transpose(m, reshape(m, planes, {n, 3, 20}), {0, 2, 1}));
  });
}

TEST(Cleanup, NamesAnUnknownPass) {
  EXPECT_EQ(resolve_pass_names({"dead_code_elimination_pass"})[0], "dead_code_elimination");
  EXPECT_THROW(resolve_pass_names({"constant_foldin"}), ValueError);
}

TEST(Fusion, TakesBatchNormResidualAndActivationIntoTheConv) {
  expect_ops("Transpose Conv Conv Transpose", [](Model& m) {
    const Value x = conv_nchw(m, m.input(kF32, {m.dynamic("n", {2, 1}), 3, 6, 5}), 4);
    const auto vector = [&] { return m.weight(kF32, {4}, {0.5, 2}); };
    const Value y = add(m, batch_norm(m, conv_nchw(m, x, 4), 1, vector(), vector(), vector(), vector(), 1e-3), x);
    m.output(mul(m, y, clip(m, add(m, y, 3.0), 0, 6)));
  });
}

TEST(Fusion, KeepsAValueThatIsAlsoAnOutput) {
  expect_ops("MatMul Map", [](Model& m) {
    const Value y = dense_layer(m, m.input(kF32, {2, 3}), 4);
    m.output(y);
    m.output(mul(m, y, unary(m, UnaryFn::kSigmoid, y)));
  });
}

TEST(Fusion, ReachesAcrossAReshape) {
  expect_ops("MatMul", [](Model& m) {
    const Value x = m.input(kF32, {m.dynamic("n", {2, 1}), 3, 4});
    m.output(add(m, reshape(m, dense_layer(m, flatten(m, x, 2), 4), x.shape()), x));
  });
}

TEST(Fusion, KeepsAnExplicitRoundingAndExactIntegers) {
  expect_ops("Map Map", [](Model& m) {
    const Value x = m.input(kF32, {50});
    m.output(sub(m, cast(m, cast(m, x, kF16), kF32), x));
    m.output(add(m, m.input(kI64, {5}), m.literal(Tensor::from_ints(kI64, {}, {(std::int64_t{1} << 60) + 1}))));
  });
}

TEST(Fusion, FoldsOnlyPaddingThatChangesNothing) {
  const auto padded_pool = [](PoolFn fn, double fill) {
    return [=](Model& m) {
      const Value x = m.input(kF32, {1, 5, 5, 2});
      const Value padded = m.add(op::Pad{PadMode::kConstant, {0, 1, 0, 0}, {0, 1, 2, 0}}, {x, scalar(m, kF32, fill)});
      m.output(m.add(op::Pool{fn, {3, 3}, Window::plain(2), {0, 0}}, {padded}));
      m.output(m.add(op::Conv{Window::plain(2)}, {padded, m.weight(kF32, {3, 2, 2, 2})}));
    };
  };
  expect_ops("Pool Conv", padded_pool(PoolFn::kAverage, 0));
  expect_ops("Pad Pool Conv", padded_pool(PoolFn::kMax, 0));
  expect_ops("Pad Pool Conv", padded_pool(PoolFn::kAverage, 1));
}

TEST(ChannelsLast, SinksThroughMovementAndReductions) {
  expect_ops("Transpose Conv Slice Pad Resize Concat Reduce Binary Conv Transpose", [](Model& m) {
    const Dim n = m.dynamic("n", {2, 1});
    const Value x = conv_nchw(m, m.input(kF32, {n, 3, 6, 4}), 4);
    const Value cut = slice(m, x, 2, 0, 2);
    Value y = m.add(op::Pad{PadMode::kEdge, {0, 0, 1, 0}, {0, 0, 0, 0}}, {cut, scalar(m, kF32, 0)});
    y = concat(m, {x, m.add(op::Resize{{n, 4, 6, 4}, {1, 1, 2, 1}, Interpolation::kLinear}, {y})}, 1);
    m.output(conv_nchw(m, mul(m, y, reduce(m, ReduceFn::kMean, y, {2, 3}, true)), 2));
  });
}

TEST(ChannelsLast, ShufflesChannelsInPlace) {
  expect_ops("Transpose Conv Transpose Conv Transpose", [](Model& m) {
    const Value x = conv_nchw(m, m.input(kF32, {2, 3, 4, 5}), 6);
    m.output(conv_nchw(m, reshape(m, transpose(m, reshape(m, x, {2, 2, 3, 4, 5}), {0, 2, 1, 3, 4}), x.shape()), 2));
  });
}

TEST(ChannelsLast, ReordersTheWeightsOfADenseHead) {
  expect_ops("Transpose Conv MatMul", [](Model& m) {
    m.output(dense_layer(m, flatten(m, conv_nchw(m, m.input(kF32, {m.dynamic("n", {2, 1}), 3, 4, 5}), 6), 1), 7));
  });
}

TEST(ChannelsLast, KeepsGroupNormInLayout) {
  expect_ops("Transpose Conv Norm Conv Transpose", [](Model& m) {
    const Value x = conv_nchw(m, m.input(kF32, {2, 3, 4, 5}), 6);
    const Value norm =
        m.add(op::Norm{{2}}, {reshape(m, x, {2, 2, 60}), m.weight(kF32, {2, 1}), m.weight(kF32, {2, 1})});
    m.output(conv_nchw(m, reshape(m, norm, x.shape()), 2));
  });
}

}  // namespace
}  // namespace kiln::harness
