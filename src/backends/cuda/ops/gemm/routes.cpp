#include "backends/cuda/ops/gemm/routes.hpp"

#include <algorithm>

#include "backends/cuda/ops/families.hpp"
#include "backends/cuda/ops/gemm/few_rows.hpp"
#include "support/format.hpp"
#include "support/numeric.hpp"

namespace kiln::cuda {
namespace {

using hopper::Chain;
using Plans = std::shared_ptr<const std::vector<hopper::Plan>>;

std::int64_t gemm_rows(const hopper::Plan& plan, const Bindings& symbols) {
  return std::max<std::int64_t>(product(plan.output.shape).evaluate(symbols) / plan.channels(), 1);
}

double estimate_alone(const hopper::Plan& plan, const DeviceProperties& gpu, const Bindings& symbols) {
  hopper::Problem problem = plan.problem;
  problem.rows = gemm_rows(plan, symbols);
  const auto bytes = [&](const Operand& operand) {
    return static_cast<double>(product(operand.shape).evaluate(symbols) * size_of(operand.dtype()));
  };
  double moved = bytes(plan.output);
  for (const Operand& input : plan.inputs) moved += bytes(input);
  return std::max(estimate_microseconds(candidate_tiles(problem, gpu)[0], problem, gpu),
                  2 + hopper::memory_microseconds(moved));
}

/// The GEMMs of `chain` in one kernel, and the others apart.
Route chain_route(const Plans& plans, std::optional<Chain> chain, const RegionJob& job, hopper::Products& wgmma) {
  const auto is_chained = [chain](const hopper::Plan& plan) {
    return chain && std::ranges::count(chain->gemms, &plan) > 0;
  };
  std::vector<std::string> names;
  for (const hopper::Plan& plan : *plans) {
    names.emplace_back(!is_chained(plan)        ? "apart"
                       : &plan == chain->head() ? "head"
                       : &plan == chain->tail() ? "tail"
                                                : "body");
  }
  const auto estimate = [=, &gpu = job.device.properties()](const Bindings& symbols) {
    const std::int64_t rows = gemm_rows(plans->back(), symbols);
    double time = chain ? estimate_microseconds(candidate_tiles(*chain, rows, gpu)[0], *chain, rows, gpu) : 0;
    for (const hopper::Plan& plan : *plans) time += is_chained(plan) ? 0 : estimate_alone(plan, gpu, symbols);
    return time;
  };
  const auto lower = [=, &job, &wgmma, reverse = wgmma.reverse] {
    wgmma.reverse = reverse;
    std::vector<Step> steps;
    for (auto plan = plans->rbegin(); plan != plans->rend(); ++plan) {
      if (!is_chained(*plan)) steps.push_back(wgmma.lower(*plan, job));
      if (chain && &*plan == &chain->body()) steps.push_back(wgmma.lower(*chain, job));
    }
    std::ranges::reverse(steps);
    return steps;
  };
  return {join(names, "+"), estimate, lower};
}

std::vector<Route> chain_routes(const RegionJob& job, hopper::Products& wgmma) {
  std::vector<hopper::Plan> made;
  for (const Node* gemm = &job.region.root(); gemm; gemm = job.region.fused_into(*gemm, DevicePass::kChainFusion)) {
    made.insert(made.begin(), hopper::make_plan(*gemm, {job.region, job.lowering, job.device}).value());
  }
  const Plans plans = std::make_shared<const std::vector<hopper::Plan>>(std::move(made));
  std::vector<Route> routes = {chain_route(plans, std::nullopt, job, wgmma)};
  const auto is_needed = [&](const hopper::Plan* plan) { return job.lowering.is_needed(plan->output.buffer); };
  const auto offer = [&](const hopper::Plan* head, const hopper::Plan* body, const hopper::Plan* tail) {
    const Chain chain{{head, body, tail}, !tail || is_needed(body)};
    if ((head && is_needed(head)) || !objection_to_chain(chain, job.device.properties()).empty()) return;
    routes.push_back(chain_route(plans, chain, job, wgmma));
  };
  const hopper::Plan *last = &plans->back(), *before = last - 1;
  offer(nullptr, before, last);
  plans->size() == 2 ? offer(before, last, nullptr) : offer(before - 1, before, last);
  return routes;
}

/// The mma.sync kernel is about half as fast on full tiles. But it has finer ones, and reads any input in place.
double mma_sync_handicap(const hopper::Plan& plan) {
  const hopper::Term& term = plan.terms[0];
  const double depth = static_cast<double>(term.axes[0].taps * term.axes[1].taps * term.channels() / term.groups);
  const double used_depth = depth * plan.element_bytes() / (plan.problem.steps * plan.problem.step_bytes);
  const double used_columns = static_cast<double>(plan.channels()) / plan.problem.columns;
  const double used = used_depth * used_columns;
  return term.repack.empty() ? 1.1 + 0.9 * used : 1.05 + 0.3 * used;
}

/// A Concat's parts can share its buffer only on the wgmma kernel, and a race of one step would not see that gain.
bool touches_concat(const hopper::Plan& plan, const Graph& graph) {
  const auto is_part = [&](const Operand& operand) {
    return std::ranges::any_of(graph.users(operand.buffer), [](const Node* user) { return user->op.is<op::Concat>(); });
  };
  return is_part(plan.output) || std::ranges::any_of(plan.inputs, is_part);
}

std::vector<Route> family_routes(const RegionJob& job, hopper::Products& wgmma) {
  const Node& gemm = job.region.root();
  const std::optional<hopper::Plan> plan = hopper::make_plan(gemm, {job.region, job.lowering, job.device});
  if (!plan || plan->pixels > 1 || touches_concat(*plan, job.lowering.graph)) return {};
  return {{"wgmma", [](const Bindings&) { return 1.0; },
           [=, &job, &wgmma] { return std::vector{wgmma.lower(*plan, job)}; }},
          {"mma.sync", [handicap = mma_sync_handicap(*plan)](const Bindings&) { return handicap; },
           [&] { return std::vector{lower_product(Generator(gemm, job))}; }}};
}

}  // namespace

std::vector<Route> routes_of(const RegionJob& job, hopper::Products& wgmma) {
  const Node& root = job.region.root();
  if (job.region.fused_into(root, DevicePass::kChainFusion)) return chain_routes(job, wgmma);
  const bool is_lone_gemm = is_product(root.op) && job.region.members().empty();
  if (!is_lone_gemm || may_have_few_rows(root, job.device.properties())) return {};
  return family_routes(job, wgmma);
}

}  // namespace kiln::cuda
