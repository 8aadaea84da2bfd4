#include "compile/optimize_model.hpp"

#include <utility>

#include "backends/reference/reference.hpp"
#include "compile/independent_rows.hpp"
#include "compile/skip_padding.hpp"
#include "engine_file/source_record.hpp"
#include "execute/feed.hpp"
#include "execute/session.hpp"
#include "plan/state_layout.hpp"
#include "plan/tuning_shapes.hpp"
#include "precision/narrowing.hpp"
#include "support/format.hpp"

namespace kiln {
namespace {

Runner runner_of(Model model) {
  return [session = std::make_shared<Session>(std::make_shared<Compiled>(std::move(model)))](const Feed& feed) {
    std::vector<TensorView> views;
    std::vector<const TensorView*> inputs;
    views.reserve(feed.size());
    for (const Tensor& tensor : feed) inputs.push_back(&views.emplace_back(tensor.view()));
    return run_session(*session, inputs, {});
  };
}

}  // namespace

PassContext pass_context_for(const Model& model) {
  const Config& config = model.config;
  PassContext context{reference::evaluate, reporter_of(config), resolve_pass_names(config.disable_passes)};
  context.stored_elements = stored_elements(*model.graph);
  if (config.dump_ir.empty()) return context;
  create_folders(config.dump_ir);
  context.after_pass = [folder = config.dump_ir, count = std::make_shared<int>(0)](std::string_view pass,
                                                                                   const Graph& graph) {
    write_file(format("{}/{:02}-{}.txt", folder, (*count)++, pass), to_string(graph));
  };
  context.after_pass("read", *model.graph);
  return context;
}

PrecisionHost precision_host_for(const Model& model) {
  Config config;
  config.device = "cpu";
  config.optimization_level = 0;
  config.timing_cache = "";
  config.seed = 0;  // So that graphs which are compared draw the same numbers.
  config.threads = model.config.threads;
  config.check_interrupt = model.config.check_interrupt;
  const auto compile = [&](bool rounds) {
    config.strict_types = rounds;
    return [config, custom_ops = model.custom_ops](Graph graph) {
      return runner_of(
          {.graph = std::make_shared<const Graph>(std::move(graph)), .config = config, .custom_ops = custom_ops});
    };
  };
  const auto small_sizes = [preferred = model.preferred_shapes](const Graph& graph) {
    return choose_small_sizes(graph, preferred);
  };
  const auto download = [](const TensorView& view) {
    const Devices devices(view.memory.is_host() ? "reference" : format("cuda:{}", view.memory.cuda_device),
                          {.loading = true});
    const std::unique_ptr<Queue> queue = devices[Place::kDevice].create_queue();
    queue->use_stream(nullptr);
    return host_copy(view, *queue);
  };
  return {compile(true), compile(false), small_sizes, download};
}

std::vector<FaintLimit> faint_limits_of(const Graph& decided, const Model& model) {
  if (!narrows_to_fp16(model.config)) return {};
  const StateLayout state = find_state(model);
  CallersPorts ports{{}, {}, batching_problem(decided).empty()};
  for (std::int64_t i = 0; i < std::ssize(decided.inputs()); ++i) {
    if (!state.is_state_input(i)) ports.inputs.push_back(i);
  }
  for (std::int64_t i = 0; i < std::ssize(decided.outputs()); ++i) {
    if (!state.is_state_output(i)) ports.outputs.push_back(i);
  }
  return find_faint_limits(decided, ports, model.config, reference::evaluate, precision_host_for(model));
}

Model optimize_model(Model model) {
  DecidedGraph decided =
      optimize_for_precision(*model.graph, model.config, pass_context_for(model), precision_host_for(model));
  return decided_model(std::move(model), std::move(decided));
}

Model decided_model(Model model, DecidedGraph decided) {
  model.faint_limits = faint_limits_of(decided.graph, model);
  decided.graph = skip_padding(std::move(decided.graph), model.config, precision_host_for(model));
  const auto source = std::exchange(model.graph, std::make_shared<const Graph>(std::move(decided.graph)));
  model.report = std::move(decided.report);
  note_source(*source, model);
  return model;
}

}  // namespace kiln
