#include "backends/cuda/ops/routes.hpp"

#include <algorithm>

#include "backends/cuda/ops/depthwise/separable.hpp"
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

double bytes_of(const Operand& operand, const Bindings& symbols) {
  return static_cast<double>(product(operand.shape).evaluate(symbols) * size_of(operand.dtype()));
}

/// Of a kernel that does little but read its first operand and write its result.
double estimate_pass(const Node& node, const Bindings& symbols) {
  constexpr double kLaunch = 1.6, kBelowMemorySpeed = 1.2;
  const double bytes = bytes_of(whole(node.inputs[0]), symbols) + bytes_of(whole(node.output()), symbols);
  return kLaunch + kBelowMemorySpeed * hopper::memory_microseconds(bytes);
}

double estimate_alone(const hopper::Plan& plan, const DeviceProperties& gpu, const Bindings& symbols,
                      const hopper::Ending* ending = nullptr) {
  const hopper::Problem problem = plan.problem_at(evaluate(plan.output.shape, symbols));
  double moved = ending ? bytes_of(whole(ending->node().output()), symbols) : 0;
  if (!ending || ending->stores_gemm()) moved += bytes_of(plan.output, symbols);
  for (const Operand& input : plan.inputs) moved += bytes_of(input, symbols);
  const hopper::Tile best = ranked_tiles(problem, ending, gpu)[0];
  return std::max(ending ? ending->microseconds(best, problem, gpu) : estimate_microseconds(best, problem, gpu),
                  2 + hopper::memory_microseconds(moved));
}

/// Each route starts in the same direction, whichever were lowered before it.
Route with_own_direction(Route route, hopper::Products& wgmma) {
  route.lower = [lower = std::move(route.lower), &wgmma, reverse = wgmma.reverse] {
    wgmma.reverse = reverse;
    return lower();
  };
  return route;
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
  const auto lower = [=, &job, &wgmma] {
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
  const std::int64_t depth_bytes = term.taps() * term.channels() / term.groups * plan.element_bytes();
  const double used_depth = static_cast<double>(depth_bytes) / (plan.problem.steps * plan.problem.step_bytes);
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

/// The root is a Pool or a Norm of the GEMM's result.
std::vector<Route> ending_routes(const Node& gemm, const RegionJob& job, hopper::Products& wgmma) {
  const Node& root = job.region.root();
  const DeviceProperties& gpu = job.device.properties();
  const hopper::Plan plan = hopper::make_plan(gemm, {job.region, job.lowering, job.device}).value();
  std::vector<Route> routes = {
      {"apart",
       [=, &gpu, &root](const Bindings& symbols) {
         return estimate_alone(plan, gpu, symbols) + estimate_pass(root, symbols);
       },
       [=, &job, &wgmma] { return std::vector{wgmma.lower(plan, job), lower_region(job, wgmma).at(0)}; }}};
  // A later pass may have given the GEMM work that leaves no room for the ending.
  const auto ending = root.op.is<op::Pool>()
                          ? make_pool_ending(plan, root, gpu)
                          : make_norm_ending(plan, root, job.lowering.is_needed(gemm.output()), job.device);
  if (!ending) return routes;
  routes.push_back({"fused",
                    [=, &gpu](const Bindings& symbols) { return estimate_alone(plan, gpu, symbols, ending.get()); },
                    [=, &job, &wgmma] { return std::vector{wgmma.lower(plan, job, ending)}; }});
  return routes;
}

std::vector<Route> gate_routes(const Node& gate, const RegionJob& job, hopper::Products& wgmma) {
  const auto route = [&](std::string name, const std::vector<Region>& regions) {
    std::vector<hopper::Plan> plans;
    for (const Region& region : regions)
      plans.push_back(hopper::make_plan(region.root(), {region, job.lowering, job.device}).value());
    const auto estimate = [plans, &gpu = job.device.properties()](const Bindings& symbols) {
      double time = 0;
      for (const hopper::Plan& plan : plans) time += estimate_alone(plan, gpu, symbols);
      return time;
    };
    const auto lower = [plans, &job, &wgmma] {
      std::vector<Step> steps;
      for (auto plan = plans.rbegin(); plan != plans.rend(); ++plan)
        steps.insert(steps.begin(), wgmma.lower(*plan, job));
      return steps;
    };
    return Route{std::move(name), estimate, lower};
  };
  return {route("apart", {Region(gate), Region(job.region.root())}), route("fused", {job.region})};
}

/// The convolutions of `block` in one kernel, and the others of `stages` apart.
Route separable_route(std::string name, const std::vector<const Node*>& stages, SeparableBlock block,
                      const RegionJob& job, hopper::Products& wgmma) {
  const auto is_apart = [block](const Node* stage) {
    return stage != block.expansion && stage != block.depthwise && stage != block.projection;
  };
  const auto estimate = [=, &gpu = job.device.properties()](const Bindings& symbols) {
    double time = block.depthwise ? estimate_microseconds(block, gpu, symbols) : 0;
    for (const Node* stage : stages) time += is_apart(stage) ? estimate_pass(*stage, symbols) : 0;
    return time;
  };
  const auto lower = [=, &job, &wgmma] {
    std::vector<Step> steps;
    for (const Node* stage : stages) {
      if (stage == block.depthwise) steps.push_back(lower_separable(block, job));
      if (is_apart(stage)) steps.push_back(lower_gemm(*stage, job, wgmma));
    }
    std::ranges::reverse(steps);
    return steps;
  };
  return {std::move(name), estimate, lower};
}

std::vector<Route> separable_routes(const RegionJob& job, hopper::Products& wgmma) {
  std::vector<const Node*> stages;  // Last first.
  for (const Node* stage = &job.region.root(); stage;
       stage = job.region.fused_into(*stage, DevicePass::kDepthwiseFusion))
    stages.push_back(stage);
  const std::size_t depthwise = is_depthwise(*stages[0]) ? 0 : 1;
  SeparableBlock block{depthwise + 1 < stages.size() ? stages.back() : nullptr, stages[depthwise],
                       depthwise > 0 ? stages[0] : nullptr};
  std::vector<Route> routes = {separable_route("apart", stages, {}, job, wgmma),
                               separable_route("fused", stages, block, job, wgmma)};
  block.projection = nullptr;
  if (stages.size() == 3 && objection_to_separable(block, job.device.properties()).empty())
    routes.insert(routes.begin() + 1, separable_route("projection apart", stages, block, job, wgmma));
  return routes;
}

/// The most fused is last.
std::vector<Route> fusion_routes(const RegionJob& job, hopper::Products& wgmma) {
  using enum DevicePass;
  const Node& root = job.region.root();
  const auto fused = [&](DevicePass pass) { return job.region.fused_into(root, pass); };
  if (fused(kChainFusion)) return chain_routes(job, wgmma);
  if (fused(kDepthwiseFusion)) return separable_routes(job, wgmma);
  if (const Node* gemm = fused(root.op.is<op::Pool>() ? kPoolFusion : kNormOutputFusion))
    return ending_routes(*gemm, job, wgmma);
  const Node* gate = fused(kGateFusion);
  return gate ? gate_routes(*gate, job, wgmma) : std::vector<Route>();
}

}  // namespace

std::vector<Route> routes_of(const RegionJob& job, hopper::Products& wgmma) {
  const Node& root = job.region.root();
  const DeviceProperties& gpu = job.device.properties();
  const bool is_lone_gemm = is_product(root.op) && job.region.members().empty() && !may_have_few_rows(root, gpu);
  std::vector<Route> routes = is_lone_gemm ? family_routes(job, wgmma) : fusion_routes(job, wgmma);
  if (gpu.always_fuses && !is_lone_gemm && !routes.empty()) routes.erase(routes.begin(), routes.end() - 1);
  for (Route& route : routes) route = with_own_direction(std::move(route), wgmma);
  return routes;
}

}  // namespace kiln::cuda
