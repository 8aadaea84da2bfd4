#include "refit/refit.hpp"

#include <algorithm>
#include <ranges>

#include "backends/reference/reference.hpp"
#include "compile/optimize_model.hpp"
#include "compile/skip_padding.hpp"
#include "engine_file/engine_file.hpp"
#include "engine_file/same_model.hpp"
#include "engine_file/source_record.hpp"
#include "engine_file/weight_replay.hpp"
#include "execute/feed.hpp"
#include "ir/named_constants.hpp"
#include "precision/calibration.hpp"
#include "precision/half_range.hpp"
#include "precision/magnitude_estimates.hpp"
#include "precision/narrowing.hpp"
#include "precision/range_fit.hpp"
#include "support/format.hpp"

namespace kiln {
namespace {

Tensor fitted(const std::string& name, const Tensor& given, const TensorType& type) {
  if (!given.memory().is_host()) refuse("the weight '{}' must be in host memory", printable(name));
  if (to_shape(given.shape()) != type.shape) {
    refuse("the weight '{}' has the shape {}, not {}", printable(name), to_string(type.shape),
           to_string(given.shape()));
  }
  return converted(given, type.dtype, name);
}

std::vector<std::string> parts_of(std::string_view text, char separator) {
  std::vector<std::string> parts;
  for (const auto part : std::views::split(text, separator)) parts.emplace_back(part.begin(), part.end());
  return parts;
}

/// A framework may have several names for one weight, of which the model keeps some. The metadata lists them as
/// "a,b;c,d".
std::map<std::string, Tensor> by_kept_names(std::map<std::string, Tensor> arrays, const ParamIndex& params,
                                            const Model& model) {
  const auto groups = model.metadata.find("kiln.tied_weights");
  if (groups == model.metadata.end()) return arrays;
  for (const std::string& group : parts_of(groups->second, ';')) {
    const std::vector<std::string> names = parts_of(group, ',');
    const auto first = std::ranges::find_if(names, [&](const std::string& name) { return arrays.contains(name); });
    if (first == names.end()) continue;
    const Tensor given = arrays.at(*first);
    for (const std::string& name : names) {
      const auto other = arrays.extract(name);
      if (other && given.memory().is_host() && other.mapped().memory().is_host() &&
          !same_contents(other.mapped(), given)) {
        refuse("the weights '{}' and '{}' are tied in the engine, but differ", printable(*first), printable(name));
      }
      if (params.types.contains(name) || model.fixed_weights.contains(name)) arrays[name] = given;
    }
  }
  return arrays;
}

/// Those of `weights` that the graph uses, in its own types.
std::map<std::string, Tensor> accepted_weights(const NamedWeights& weights, const ParamIndex& params,
                                               const Model& model) {
  std::vector<std::string> known;
  for (const auto& [name, type] : params.types) known.push_back(name);
  std::map<std::string, Tensor> accepted;
  const std::map<std::string, Tensor> arrays = by_kept_names(weights.arrays, params, model);
  for (const auto& [name, given] : arrays) {
    const auto type = params.types.find(name);
    const auto kept = model.fixed_weights.find(name);
    if (kept != model.fixed_weights.end()) {
      if (kept->second != fingerprint_of(given)) {
        refuse("the weight '{}' cannot change, because the build relied on its values; build the model again",
               printable(name));
      }
    } else if (type != params.types.end()) {
      accepted.emplace(name, fitted(name, given, type->second));
    } else if (!weights.is_whole_model && !std::ranges::binary_search(model.unused_weights, name)) {
      refuse("the engine has no weight '{}'.{}", printable(name), suggestion(name, known));
    }
  }
  if (weights.is_whole_model) {
    std::erase_if(known, [&](const std::string& name) { return arrays.contains(name); });
    if (!known.empty())
      refuse("it is another model: it lacks {} of the engine's weights, such as '{}'", known.size(),
             printable(known[0]));
  }
  if (weights.arrays.empty()) refuse("there are no weights to refit");
  if (weights.graph) require_same_model(*weights.graph, model);
  return accepted;
}

/// The two graphs differ only in their weights.
void require_nothing_to_vanish(const Graph& old, const Graph& fresh) {
  constexpr double kMargin = 16;  // The estimates are rough.
  const auto unknown = [](Value) { return 0.0; };
  const std::vector<double> before = estimate_magnitudes(old, unknown), after = estimate_magnitudes(fresh, unknown);
  if (before.size() != after.size()) return;
  for (const Node* node : fresh.nodes()) {
    const auto inner = subgraphs_of(node->op), old_inner = subgraphs_of(old.nodes()[node->position]->op);
    for (std::size_t i = 0; i < inner.size(); ++i) require_nothing_to_vanish(*old_inner.at(i), *inner[i]);
    for (const Value value : node->outputs()) {
      const double size = after[value.id()];
      if (value.dtype() == DType::kFloat16 && size > 0 &&
          size * kMargin < std::min(kFaintForHalf, before[value.id()])) {
        refuse("the new weights make the result of {} too small for FP16; build the model again", node->describe());
      }
    }
  }
}

}  // namespace

std::shared_ptr<const Compiled> refitted(const Compiled& compiled, const NamedWeights& weights) {
  Model model = compiled.model;
  model.file = nullptr;  // It is whole again, and other threads may be reading it.
  const ParamIndex params(*model.graph);
  const std::map<std::string, Tensor> fresh = accepted_weights(weights, params, model);
  if (!model.config.tolerance.empty()) {
    refuse("`tolerance` was met with the old weights. Give the refit `calibration` data, on which it is met again");
  }
  model.graph = std::make_shared<const Graph>(replay_weights(*model.graph, fresh, params.held));
  if (narrows_to_fp16(model.config)) require_nothing_to_vanish(*compiled.model.graph, *model.graph);
  model.faint_limits = faint_limits_of(*model.graph, model);
  require_padding_to_stay_unread(*model.graph, model.config, precision_host_for(model));
  if (rests_on_data(model)) {
    const RangeFit fit =
        require_ranges_to_fit(*compiled.model.graph, *model.graph, {model.fitting_inputs, model.calibrated_losses},
                              model.config, reference::evaluate, precision_host_for(model));
    model.fitting_inputs = fit.inputs;
    model.calibrated_losses = fit.losses;
    reporter_of(model.config)
        .warn(
            "the new weights are quantised with the old activation scales and equalisation, and without bias "
            "correction. `calibration` data would measure those again");
  }
  model.report = {.method = model.report.method};
  model.config.device = compiled.kernels.device;
  model.config.replan = true;
  return std::make_shared<const Compiled>(std::move(model), compiled.kernels);
}

std::shared_ptr<const Compiled> recalibrated(const Compiled& compiled, const NamedWeights& weights,
                                             const Dataset& data) {
  Model model = compiled.model;
  if (!rests_on_data(model)) {
    refuse(
        "`calibration` serves the refit of an engine that was calibrated, or built under a `tolerance`; this is "
        "neither");
  }
  if (data.path == "live") refuse("a refit cannot calibrate live; give it sample inputs");
  const ParamIndex params(*model.graph);
  std::map<std::string, Tensor> all = accepted_weights(weights, params, model);
  all.insert(params.held.begin(), params.held.end());
  if (!weights.graph && !model.source) {
    refuse(
        "this engine is from a release that kept too little to calibrate it from weights alone; give the model's file");
  }
  const Graph restored = weights.graph ? Graph() : with_weights(*model.source, all);
  const Graph& source = weights.graph ? *weights.graph : restored;

  Config config = model.config;
  config.calibration = config.validation = {};
  (model.report.method.empty() ? config.validation : config.calibration) = data;
  config.calibration_iters.reset();
  config.calibration_cache.clear();
  Calibration calibration(source, config,
                          {reference::evaluate, reporter_of(config), resolve_pass_names(config.disable_passes)},
                          precision_host_for(model));
  calibration.read_sources();
  DecidedGraph decided = calibration.finish();
  model.faint_limits = faint_limits_of(decided.graph, model);
  decided.graph = skip_padding(std::move(decided.graph), config, precision_host_for(model));
  model.graph = std::make_shared<const Graph>(std::move(decided.graph));
  model.report = std::move(decided.report);
  model.fitting_inputs = model.calibrated_losses = {};
  // The restored graph lacks the nodes and weights that have no effect, so the old notes on it stand.
  if (weights.graph) note_source(source, model);
  model.config.device = compiled.kernels.device;
  return std::make_shared<const Compiled>(self_contained(model));
}

std::vector<TensorSpec> refittable_weights(const Graph& graph) {
  std::vector<TensorSpec> specs;
  for (const auto& [name, type] : ParamIndex(graph).types) {
    if (std::ranges::binary_search(graph.pinned_params(), name)) continue;
    const Ints shape = static_sizes(type.shape);
    // Arrays hold 4-bit integers one to a byte.
    const DType dtype = type.dtype == DType::kInt4    ? DType::kInt8
                        : type.dtype == DType::kUInt4 ? DType::kUInt8
                                                      : type.dtype;
    specs.push_back({name, dtype, shape, std::vector<std::string>(shape.size()), {}, shape, shape, shape});
  }
  return specs;
}

}  // namespace kiln
