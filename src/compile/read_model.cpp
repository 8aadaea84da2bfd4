#include "compile/read_model.hpp"

#include "backends/reference/reference.hpp"
#include "compile/cache_sizes.hpp"
#include "compile/declare_inputs.hpp"
#include "compile/independent_rows.hpp"
#include "engine_file/engine_file.hpp"
#include "kiln/survey.hpp"
#include "passes/passes.hpp"
#include "passes/reading_choices.hpp"
#include "plan/compiled.hpp"
#include "plan/custom_ops.hpp"
#include "support/format.hpp"

namespace kiln {
namespace {

void warn_of_unread_settings(std::string_view model_format, const Config& config, const Reporter& reporter) {
  if (model_format != "TensorFlow" && (!config.signature.empty() || !config.tags.empty())) {
    reporter.warn(format("`signature` and `tags` mean nothing to a model from {}", model_format));
  }
  const bool takes_file = model_format == "MXNet" || model_format == "Paddle";
  if ((!takes_file && !config.params.empty()) || (model_format == "TensorFlow" && !config.param_arrays.empty())) {
    reporter.warn(format("`params` means nothing to a model from {}; `refit` changes its weights", model_format));
  }
}

/// `progress` says how far the reading came. With `split`, it is a trial: it notes there the axes that were parted from
/// their namesakes, and is silent if there are any.
Model read_with(const Reader& reader, const ModelSource& source, const Config& config, ModelSurvey& progress,
                const std::map<std::string, std::string>& ties, Namesakes* split = nullptr) {
  Reporter reporter = reporter_of(config);
  progress = {};
  Model model{.config = config, .custom_ops = gather_custom_ops(config)};
  const bool fallback_fits = config.fallback == lowercase(reader.format) ||
                             (config.fallback == "onnxruntime" && reader.format == std::string_view("ONNX"));
  if (find_custom_op(model.custom_ops, "*") && !fallback_fits) {
    reporter.warn(format("`fallback`: {} runs no node of a model from {}", config.fallback, reader.format));
    std::erase_if(model.custom_ops, [](const CustomOp& op) { return op.name == "*"; });
  }
  Builder builder(reference::evaluate);
  ReadContext context{builder, config, reporter, [&](const std::vector<DeclaredInput>& declared) {
                        for (const DeclaredInput& input : declared) progress.inputs.push_back(input.name);
                        DeclaredValues made = declare_inputs(builder, declared, config, ties);
                        if (split) *split = made.namesakes;
                        if (split && !split->empty()) reporter.log = [](LogLevel, std::string_view) {};
                        model.preferred_shapes = std::move(made.preferred_shapes);
                        return made.values;
                      }};
  context.appends_to_caches = std::ranges::count(config.disable_passes, kCacheAppending.name, plain_pass_name) == 0;
  context.is_custom = [&](const std::string& op) { return find_custom_op(model.custom_ops, op) != nullptr; };
  context.add_custom = [&](Builder& into, const CustomNode& node, const std::vector<Value>& operands) {
    return add_custom_node(into, model.custom_ops, node, operands);
  };
  reporter.progress("reading", 0);
  try {
    reader.read(source, context);
  } catch (const ValueError&) {
    if (!builder.sources().empty()) progress.node = builder.sources().front().name;
    throw;
  }
  const auto replaced = builder.replaced_batch();
  model.graph = std::make_shared<const Graph>(std::move(builder).finish());
  model.inputs_by_name_only = context.inputs_by_name_only;
  model.absent_axes = std::move(context.absent_axes);
  model.stored_weights = std::move(context.stored_weights);
  model.metadata = std::move(context.metadata);
  if (model.graph->outputs().empty()) refuse("the model has no output");
  if (replaced && !replaced->second.is_constant()) require_independent_samples(*model.graph, replaced->second);
  return model;
}

/// Algebra sees more where axes are one symbol, so those of one name stay apart only if no node needs them equal.
Model read_with_ties(const Reader& reader, const ModelSource& source, const Config& config, ModelSurvey& progress) {
  Namesakes split;
  std::map<std::string, std::string> ties;
  Config fixed = config;
  try {
    Model trial = read_with(reader, source, config, progress, {}, &split);
    if (split.empty()) return trial;
    ties = tie_namesakes(*trial.graph, split);
    tie_cache_sizes(*trial.graph, split, ties);
    fixed = with_fixed_cache_sizes(*trial.graph, ties, config);
  } catch (const ValueError&) {
    if (split.empty()) throw;
    ties.insert(split.begin(), split.end());
  }
  return read_with(reader, source, fixed, progress, ties);
}

ModelSurvey survey_of(const ModelSource& source, const Config& config) {
  ModelSurvey found;
  try {
    read_with_ties(find_reader(source), source, config, found);
  } catch (const ValueError& error) {
    found.problem = error.what();
  }
  return found;
}

}  // namespace

ModelSurvey survey(const std::string& model, const Config& config) { return survey_of(open_model(model), config); }

ModelSurvey survey(std::span<const std::byte> model, const Config& config) {
  return survey_of({{}, Bytes::copy(model)}, config);
}

Model read_model(const ModelSource& source, const Config& config) {
  if (starts_as_engine(source.bytes.text()))
    refuse("'{}' is an engine already; load it instead of building it", source.path);
  const Reader reader = find_reader(source);
  warn_of_unread_settings(reader.format, config, reporter_of(config));
  try {
    ModelSurvey progress;
    return read_with_ties(reader, source, config, progress);
  } catch (const ValueError& error) {
    if (std::string_view(error.what()).ends_with(kInconsistentBatch)) refuse("{}", kInconsistentBatch);
    if (source.path.empty()) throw;
    refuse("{}: {}", source.path, error.what());
  }
}

}  // namespace kiln
