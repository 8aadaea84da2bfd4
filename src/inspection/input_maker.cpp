#include <algorithm>

#include "api/engine_impl.hpp"
#include "execute/feed.hpp"
#include "kiln/inspection.hpp"
#include "precision/made_up_inputs.hpp"
#include "support/format.hpp"
#include "support/numeric.hpp"

namespace kiln {
namespace {

/// The reference back end takes a second or two for this many multiplications, or for this many runs.
constexpr double kQuickWork = 1e9, kQuickRuns = 4096;

}  // namespace

struct InputMaker::Impl {
  std::shared_ptr<const Compiled> compiled;
  MadeUpInputs inputs;
};

InputMaker::InputMaker(const Engine& engine) {
  const std::shared_ptr<const Compiled> compiled = engine.impl().compiled();
  impl_ = std::make_shared<const Impl>(Impl{compiled, {*compiled->model.graph, compiled->model.config}});
}

Tensor InputMaker::make(std::size_t input, const Ints& shape, const Draw& draw) const {
  using Ids = kiln::Draw::Ids;
  return impl_->inputs.make(input, shape,
                            {draw.round, {draw.low, draw.high}, draw.small_ids ? Ids::kSmallest : Ids::kEachOnce});
}

std::int64_t InputMaker::rounds_to_cover(const InputShapes& shapes) const {
  const Graph& graph = *impl_->compiled->model.graph;
  std::vector<Ints> ordered;
  std::int64_t rounds = 1;
  for (const Port& port : graph.inputs()) {
    const std::int64_t ids = impl_->inputs.ids_to_cover(ordered.size());
    rounds = std::max(
        rounds, ceil_div(ids, std::max<std::int64_t>(element_count(ordered.emplace_back(shapes.at(port.name))), 1)));
  }
  Bindings sizes = impl_->compiled->optimal_sizes;
  match_shapes(graph.inputs(), ordered, sizes);
  const auto quick = static_cast<std::int64_t>(std::clamp(kQuickWork / work_of(graph, sizes), 1.0, kQuickRuns));
  if (rounds > quick) {
    reporter_of(impl_->compiled->model.config)
        .warn(format(
            "to be quick, the made-up ids read only {:.2g}% of the rows of a table. Give `--input` ids to check others",
            100 * static_cast<double>(quick) / static_cast<double>(rounds)));
  }
  return std::min(rounds, quick);
}

}  // namespace kiln
