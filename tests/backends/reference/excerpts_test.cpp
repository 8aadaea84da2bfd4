// A few elements of a result, computed alone, equal those of the whole result.
#include "backends/reference/excerpts.hpp"

#include <algorithm>
#include <numeric>

#include "backends/op_suite.hpp"
#include "support/numeric.hpp"

namespace kiln::harness {
namespace {

/// Short runs at both ends and in between, each of which is one excerpt.
std::vector<Ints> runs_within(std::int64_t size) {
  const std::int64_t length = std::min<std::int64_t>(size, 3);
  std::vector<Ints> runs;
  for (const std::int64_t tenths : {0, 3, 7, 10}) {
    Ints& run = runs.emplace_back(length);
    std::iota(run.begin(), run.end(), (size - length) * tenths / 10);
  }
  return runs;
}

void expect_excerpts_to_match(const Define& define) {
  Model model;
  define(model);
  const std::vector<Tensor> inputs = model.feeds().at(0);
  Bindings symbols;
  for (const auto& [name, range] : model.config.dims) symbols.set(name, range.opt.value());
  const Graph graph = std::move(model).finish();
  if (std::ranges::any_of(graph.nodes(), [](const Node* node) { return decides_sizes(node->op); })) return;
  const std::vector<Tensor> results = run_engine(build_oracle(define), inputs);
  const auto source = [&](Value value, const Ints& offsets) -> std::optional<Tensor> {
    const auto port = std::ranges::find(graph.inputs(), value, &Port::value);
    if (port != graph.inputs().end()) return reference::take(inputs[port - graph.inputs().begin()], offsets);
    return value.constant() ? std::optional(reference::take(*value.constant(), offsets)) : std::nullopt;
  };
  for (std::size_t i = 0; i < results.size(); ++i) {
    for (const Ints& run : runs_within(results[i].size())) {
      const Tensor excerpt = reference::Excerpts(symbols, source, 1 << 30).elements(graph.outputs()[i].value, run);
      EXPECT_TRUE(same_contents(excerpt, reference::take(results[i], run))) << "output " << i << " from " << run.at(0);
    }
  }
}

TEST(Excerpts, EqualTheWholeResultForEveryOp) {
  OpCases cases;
  for (const auto add_cases : {add_elementwise_cases, add_movement_cases, add_reduction_cases, add_image_cases,
                               add_product_cases, add_packed_cases}) {
    add_cases(cases);
  }
  for (const OpCases::Case& each : cases.all()) {
    SCOPED_TRACE(each.name);
    expect_excerpts_to_match(each.define);
  }
}

TEST(Excerpts, CostOnlyTheirOwnWindows) {
  Model m;
  const Window window{{1, 1}, {1, 1}, {1, 1}, {1, 1}};
  const Value x = m.input(kF32, {64, 512, 512, 8});
  const Value y = m.add(op::Conv{window},
                        {m.add(op::Conv{window}, {x, m.weight(kF32, {8, 3, 3, 8})}), m.weight(kF32, {8, 3, 3, 8})});
  const auto ones = [&](Value value, const Ints& offsets) {
    const bool is_given = value == x || value.constant();
    return is_given ? std::optional(Tensor::from_doubles(kF32, {std::ssize(offsets)}, {1})) : std::nullopt;
  };
  // At the corner, the four pixels that the second window covers have 4, 6, 6 and 9 taps in the image.
  EXPECT_EQ(reference::Excerpts({}, ones, 2000).elements(y, {0}).to_doubles(), std::vector<double>{25 * 8 * 8});
  EXPECT_THROW(reference::Excerpts({}, ones, 100).elements(y, {0}), Error);
}

}  // namespace
}  // namespace kiln::harness
