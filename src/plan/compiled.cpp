#include "plan/compiled.hpp"

#include <algorithm>

#include "engine_file/loaded_file.hpp"
#include "ir/ports.hpp"
#include "plan/cache_branches.hpp"
#include "plan/caches.hpp"
#include "plan/partition.hpp"
#include "plan/sampling.hpp"
#include "plan/tuning_shapes.hpp"
#include "support/format.hpp"

namespace kiln {
namespace {

std::string why_unusable(const SavedKernels& saved, const Backend& backend) {
  if (saved.fingerprint == backend.fingerprint()) return backend.rejects(saved.cache);
  return format("its kernels were chosen for '{}', and this is '{}'", printable(saved.fingerprint),
                backend.fingerprint());
}

/// The graph that is planned: the model's, as the device wants it, and then with what its state needs.
std::shared_ptr<const Graph> graph_to_plan(const Model& model, const Devices& devices, StateLayout& state) {
  std::shared_ptr<const Graph> graph = prepare_for_device(model.graph, devices);
  if (state.slots.empty()) return graph;
  // A cache lives on the device, where the fallback could not append to it.
  if (!needs_fallback(*graph, devices)) graph = std::make_shared<const Graph>(append_to_caches_in_place(*graph, state));
  return state.decoder ? std::make_shared<const Graph>(with_sampling(*graph, state)) : graph;
}

/// A merged decoder's, if both branches can write its caches in place; else null, with `state` as it was.
std::shared_ptr<const Graph> branches_to_plan(const Model& model, std::span<const Model> branches,
                                              const Devices& devices, StateLayout& state) {
  const auto with_past = prepare_for_device(branches[0].graph, devices);
  const auto without_past = prepare_for_device(branches[1].graph, devices);
  if (needs_fallback(*with_past, devices) || needs_fallback(*without_past, devices)) return nullptr;
  StateLayout layout = state;
  Graph appending = append_to_caches_in_place(*with_past, layout);
  std::optional<Graph> starting = start_caches_in_place(*without_past, appending, layout);
  if (!starting || layout.step_symbols.empty()) return nullptr;
  if (layout.decoder) {
    appending = with_sampling(appending, layout);
    starting = with_sampling(*starting, layout);
  }
  state = std::move(layout);
  state.cache_flag = find_port(model.graph->inputs(), kCacheFlag);
  return std::make_shared<const Graph>(join_branches(std::move(appending), std::move(*starting), *model.graph));
}

/// A merged decoder as two models, the one with a past first; none for any other model.
std::vector<Model> branches_of(const Model& model, const StateLayout& state) {
  std::vector<Model> branches;
  for (Graph& graph : split_on_cache_flag(*model.graph, state)) {
    branches.push_back({.graph = std::make_shared<const Graph>(std::move(graph))});
    branches.back().preferred_shapes = model.preferred_shapes;
  }
  return branches;
}

/// Those of runs without a state, and then those of a decoder's step.
std::vector<Bindings> shapes_to_plan(const Model& model, const StateLayout& state, TuningShapes tuning) {
  for (Bindings& sizes : tuning.shapes) state.bind(sizes, true, false);
  if (!tuning.runnable) return tuning.shapes;
  if (std::optional<Bindings> step = sizes_of_one_token(model, state, tuning.shapes[0])) {
    state.bind(*step, false, true);
    tuning.shapes.push_back(std::move(*step));
  }
  return tuning.shapes;
}

}  // namespace

Compiled::Compiled(Model given, std::optional<SavedKernels> saved) : model(std::move(given)), state(find_state(model)) {
  const Reporter reporter = reporter_of(model.config);
  TuningShapes tuning = choose_tuning_shapes(model);
  runs_at_optimal_sizes = tuning.runnable;
  const std::vector<Model> branches = branches_of(model, state);
  // No shape need suit both, as each wants a mask of another length.
  const auto is_timeable = [](const Model& branch) { return choose_tuning_shapes(branch).timeable; };
  if (!branches.empty()) tuning.timeable = std::ranges::all_of(branches, is_timeable);

  BackendOptions options{model.config, reporter, &kernels.cache, saved.has_value()};
  if (!saved && !tuning.timeable && options.config.optimization_level > 0) {
    reporter.info("kernels are chosen without timing, because no usual input shape suits the model; give one as `opt`");
  }
  if (saved || !tuning.timeable) options.config.optimization_level = 0;
  const bool stays = saved && model.config.device.empty();
  kernels.device = stays ? resolve_device(saved->device.substr(0, saved->device.find(':')), reporter)
                         : resolve_device(model.config.device, reporter);
  devices = std::make_unique<Devices>(kernels.device, std::move(options));
  kernels.fingerprint = backend().fingerprint();

  const std::string change = saved ? why_unusable(*saved, backend()) : "";
  if (saved && change.empty()) {
    kernels.cache = std::move(saved->cache);
  } else if (saved) {
    if (!model.config.replan) refuse("{}, but `replan` is off", change);
    reporter.warn(format("the engine is planned again, without timing: {}", change));
    replanned = true;
  }
  const auto release = [&](const Tensor& tensor) {
    if (model.file) model.file->release(tensor);
  };
  std::shared_ptr<const Graph> graph = branches.empty() ? nullptr : branches_to_plan(model, branches, *devices, state);
  std::vector<std::vector<Bindings>> branch_shapes;
  if (graph) {
    for (const Model& each : branches) branch_shapes.push_back(shapes_to_plan(each, state, choose_tuning_shapes(each)));
  } else {
    graph = graph_to_plan(model, *devices, state);
  }
  const std::vector<Bindings> shapes = shapes_to_plan(model, state, tuning);
  optimal_sizes = shapes[0];
  plan = make_plan(graph, state, {*devices, shapes, model.custom_ops, release, branch_shapes});
  while (backend().has_raced()) {
    plan.reset();
    devices = std::make_unique<Devices>(kernels.device, devices->options());
    plan = make_plan(graph, state, {*devices, shapes, model.custom_ops, release, branch_shapes});
  }
}

Compiled::Compiled(Model given, std::shared_ptr<const Compiled> planned)
    : model(std::move(given)),
      state(planned->state),
      kernels(planned->kernels),
      replanned(planned->replanned),
      optimal_sizes(planned->optimal_sizes),
      runs_at_optimal_sizes(planned->runs_at_optimal_sizes),
      plan_owner(planned->plan_owner ? planned->plan_owner : planned),
      devices(planned->devices),
      plan(planned->plan) {}

}  // namespace kiln
