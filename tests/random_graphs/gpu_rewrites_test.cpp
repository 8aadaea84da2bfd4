// What the GPU's host code works out by itself, checked on the reference back end.
#include "backends/cuda/rewrites/rewrites.hpp"

#include <cmath>

#include "backends/cuda/layer_cases.hpp"
#include "backends/cuda/ops/attention/constant_masks.hpp"
#include "backends/reference/reference.hpp"
#include "passes/passes.hpp"
#include "random_graphs/generator.hpp"
#include "support/numeric.hpp"

namespace kiln::harness {
namespace {

/// Nothing if the graph has a node whose sizes depend on data.
std::optional<std::vector<Tensor>> run_by_reference(const Graph& graph, const std::vector<Tensor>& feed) {
  std::vector<Tensor> values(graph.value_count());
  Bindings symbols;
  for (std::size_t i = 0; i < feed.size(); ++i) {
    const Value input = graph.inputs()[i].value;
    values[input.id()] = feed[i];
    for (int axis = 0; axis < input.rank(); ++axis) {
      if (!input.dim(axis).is_constant()) symbols.set(input.dim(axis).symbol_name(), feed[i].shape()[axis]);
    }
  }
  for (const Node* node : graph.nodes()) {
    if (decides_sizes(node->op)) return std::nullopt;
    if (node->output().constant()) values[node->output().id()] = *node->output().constant();
    if (is_leaf(node->op)) continue;
    std::vector<TensorView> operands, results;
    for (const Value input : node->inputs) operands.push_back(values[input.id()].view());
    for (const Value result : node->outputs()) {
      values[result.id()] = Tensor(result.dtype(), evaluate(result.shape(), symbols));
      results.push_back(values[result.id()].view());
    }
    reference::run(node->op, symbols, operands, results);
  }
  std::vector<Tensor> outputs;
  for (const Port& port : graph.outputs()) outputs.push_back(values[port.value.id()]);
  return outputs;
}

/// The rewritten graph, if there is one, once it has given the same answers.
std::optional<Graph> checked_rewrite(const Define& define) {
  Model model;
  define(model);
  const std::vector<Tensor> feed = model.feeds()[0];
  const BackendOptions options{model.config};
  const Graph graph = optimize(std::move(model).finish(), {reference::evaluate});
  std::optional<Graph> rewritten = cuda::rewrite_layouts(graph, {.capability = 90}, options);
  const auto expected = rewritten ? run_by_reference(graph, feed) : std::nullopt;
  if (!expected) return std::nullopt;
  const std::vector<Tensor> actual = run_by_reference(*rewritten, feed).value();
  for (std::size_t i = 0; i < actual.size(); ++i) expect_close(actual[i], (*expected)[i]);
  return rewritten;
}

TEST(GpuRewrites, ShufflesAndOddChannelsVanishIntoTheWeights) {
  const OpCases cases = gpu_layer_cases();
  const Graph graph =
      checked_rewrite(std::ranges::find(cases.all(), "ShuffledChannels_float32", &OpCases::Case::name)->define).value();
  for (const Node* node : graph.nodes()) {
    EXPECT_FALSE(node->op.is<op::Transpose>());
    if (node->op.is<op::Conv>()) {
      EXPECT_EQ(node->inputs[0].dim(-1).value() % 8, 0) << node->describe();
    }
  }
}

TEST(GpuRewrites, OnlyAResizeThatRepeatsEachPixelFoldsIntoItsConvolution) {
  const OpCases cases = gpu_layer_cases();
  const Graph graph =
      checked_rewrite(std::ranges::find(cases.all(), "Upsampling_float32", &OpCases::Case::name)->define).value();
  EXPECT_EQ(std::ranges::count_if(graph.nodes(), [](const Node* node) { return node->op.is<op::Resize>(); }), 1);
}

TEST(GpuRewrites, MergedHeadsNeedNoCopy) {
  const Graph graph =
      checked_rewrite([](Model& m) {
        const Value packed = transpose(m, m.input(kF32, {2, 5, 3, 4, 8}), {2, 0, 3, 1, 4});
        const Value queries = narrow(m, reshape(m, packed, {3, 8, 5, 8}), 0, 1, 1);
        m.output(unary(m, UnaryFn::kTanh, reshape(m, queries, {2, 4, 5, 8})));
        const auto merged = [&](Value x) { return reshape(m, transpose(m, x, {0, 2, 1, 3}), {8, 5, 8}); };
        const Value table = expand(m, m.input(kF32, {1, 5, 4, 8}), {2, 1, 1, 1});
        m.output(m.add(op::MatMul{true}, {merged(m.input(kF32, {2, 5, 4, 8})), merged(table)}));
      }).value();
  for (const Node* node : graph.nodes()) {
    if (!node->op.is<op::MatMul>() && !is_elementwise(node->op)) continue;
    for (const Value input : node->inputs) EXPECT_TRUE(strided(input).buffer.as<op::Input>()) << node->describe();
  }
}

TEST(GpuRewrites, RandomGraphsKeepTheirAnswers) {
  int rewritten = 0;
  for (std::uint64_t seed = 0; seed < 600; ++seed) {
    SCOPED_TRACE(seed);
    rewritten += checked_rewrite([&](Model& m) { Generator(m, kF32, seed, true).grow(8); }).has_value();
  }
  EXPECT_GE(rewritten, 20);
}

using MaskOf = std::function<Value(Model&, Value query, Value key)>;

/// Expects spans that say what the mask's own elements do, or with no `has_spans` none.
void expect_spans(const MaskOf& mask_of, bool has_spans) {
  constexpr std::int64_t kQueries = 300, kKeys = 333;
  Model m;
  const Value q = m.input(kF16, {1, kQueries, 1, 8}), k = m.input(kF16, {1, kKeys, 1, 8});
  const Value mask = mask_of(m, m.literal(Tensor::from_ints(kI64, {kQueries, 1}, axis_range(0, kQueries))),
                             m.literal(Tensor::from_ints(kI64, {kKeys}, axis_range(0, kKeys))));
  const Tensor elements = m.known_value(mask).value();
  for (const Value bias : {mask, m.literal(elements)}) m.output(m.add(op::Attention{}, {q, k, k, bias}));
  PassContext unfolded{reference::evaluate, {}, {"constant_folding"}};
  const Graph graph = fuse(std::move(m).finish(), unfolded);
  const std::vector<double> biases = elements.to_doubles();
  for (const Port& port : graph.outputs()) {
    const std::optional<Tensor> spans = cuda::constant_spans(port.value.node());
    ASSERT_EQ(spans.has_value(), has_spans);
    const Ints ends = spans ? spans->to_ints() : Ints();
    for (std::int64_t i = 0; spans && i < kQueries * kKeys; ++i) {
      const bool is_seen = ends[i / kKeys * 2] <= i % kKeys && i % kKeys < ends[i / kKeys * 2 + 1];
      ASSERT_TRUE(is_seen ? biases[i] == 0 : biases[i] <= -1e30) << i;
    }
  }
}

TEST(GpuMasks, AConstantMaskHasSpansOnlyIfEachRowShowsOneRunOfKeys) {
  const auto band = [](double from, double to, double fill) {
    return [=](Model& m, Value query, Value key) {
      const Value distance = unary(m, UnaryFn::kAbs, sub(m, query, key));
      const Value seen = binary(m, BinaryFn::kAnd, less_than(m, from, distance), less_than(m, distance, to));
      return where(m, seen, scalar(m, kF32, 0), scalar(m, kF32, fill));
    };
  };
  expect_spans(band(-1, 65, lowest_of(kF32)), true);
  expect_spans(band(-1, 0, -HUGE_VAL), true);
  expect_spans(band(-1, 0, lowest_of(kF32)), false);
  expect_spans(band(2, 65, -HUGE_VAL), false);
  expect_spans(band(-1, 65, -100), false);
  expect_spans([](Model& m, Value query, Value key) { return mul(m, cast(m, less_than(m, query, key), kF32), -1e32); },
               true);
  expect_spans(band(-1, 65, -1e9), false);  // FP16 operands can make scores that differ by more.
}

}  // namespace
}  // namespace kiln::harness
