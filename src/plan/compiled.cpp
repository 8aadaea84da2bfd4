#include "plan/compiled.hpp"

#include "engine_file/loaded_file.hpp"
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

}  // namespace

Compiled::Compiled(Model given, std::optional<SavedKernels> saved) : model(std::move(given)), state(find_state(model)) {
  const Reporter reporter = reporter_of(model.config);
  TuningShapes tuning = choose_tuning_shapes(model);
  runs_at_optimal_sizes = tuning.runnable;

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
  std::shared_ptr<const Graph> graph = graph_to_plan(model, *devices, state);
  for (Bindings& sizes : tuning.shapes) state.bind(sizes, true, false);
  optimal_sizes = tuning.shapes[0];
  if (std::optional<Bindings> step = tuning.runnable ? sizes_of_one_token(model, state, optimal_sizes) : std::nullopt) {
    state.bind(*step, false, true);
    tuning.shapes.push_back(std::move(*step));
  }
  plan = make_plan(graph, state, {*devices, tuning.shapes, model.custom_ops, release});
  while (backend().has_raced()) {
    plan.reset();
    devices = std::make_unique<Devices>(kernels.device, devices->options());
    plan = make_plan(graph, state, {*devices, tuning.shapes, model.custom_ops, release});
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
