#include "precision/precision.hpp"

#include <algorithm>

#include "precision/calibration.hpp"
#include "precision/explicit_quantization.hpp"
#include "precision/half_range.hpp"
#include "precision/layer_rules.hpp"
#include "precision/probe.hpp"
#include "precision/weight_packer.hpp"
#include "support/format.hpp"

namespace kiln {

void check_precision_settings(const Graph& model, const Config& config) {
  check_layer_precisions(model, config);
  const bool has_data = !config.calibration.empty() || config.calibrator_object;
  const bool has_ranges = has_data || !config.calibration_cache.empty();
  if (!config.calibrator.empty() &&
      std::count(kCalibrationMethods.begin(), kCalibrationMethods.end(), config.calibrator) == 0) {
    refuse("calibrator: '{}' is none of entropy, minmax, percentile and mse", printable(config.calibrator));
  }
  if (wants_quantization(config) && !has_ranges && !is_quantized(model)) {
    refuse(
        "{} needs the range of each tensor. Give sample inputs as `calibration` (or \"live\"), a calibrator "
        "object or a `calibration_cache`, or use a model that is already quantised",
        quantization_name(config));
  }
  if (!wants_quantization(config) &&
      (is_live(config) || !config.calibration_cache.empty() || !config.calibrator.empty())) {
    refuse(
        "live calibration, `calibrator` and `calibration_cache` serve INT8 and FP8 alone: set precision to int8 or "
        "fp8");
  }
  if (!config.calibration.empty() && config.calibrator_object) {
    refuse("give either `calibration` or a calibrator object, which brings its own data");
  }
  if (!config.tolerance.empty() && !has_data && config.validation.empty()) {
    refuse("tolerance needs data to measure on: give `validation` or `calibration`");
  }
  if (!config.tolerance.empty() && config.precision == Precision::kTf32) {
    refuse("tolerance cannot be measured for tf32, which only a GPU computes; use fp32, fp16 or bf16");
  }
}

DecidedGraph optimize_for_precision(const Graph& model, const Config& config, const PassContext& context,
                                    const PrecisionHost& host) {
  check_precision_settings(model, config);
  const bool has_sources = !config.calibration.empty() || !config.validation.empty() || config.calibrator_object ||
                           !config.calibration_cache.empty();
  if (!config.calibration.empty() && !config.precision && config.layer_precisions.empty() && config.tolerance.empty() &&
      config.weight_precision.empty()) {
    context.reporter.warn(
        "`calibration` is given but `precision` is not, so nothing is quantised: set it to int8 or fp8");
  }
  if (config.calibration_iters && config.calibration.empty() && !config.calibrator_object) {
    context.reporter.warn("`calibration_iters` has no effect without `calibration` or a calibrator object");
  }
  if (has_sources) {
    Calibration calibration(model, config, context, host);
    calibration.read_sources();
    return calibration.finish();
  }
  Graph graph = simplify(model, context);
  if (is_quantized(graph)) graph = lower_explicit_quantization(graph, config, context);
  if (wants_quantization(config) && !has_quantized_products(graph)) {
    context.reporter.warn(format(
        "the model's own scales make no layer {}, which takes those of both operands; give `calibration` data for a "
        "float model",
        quantization_name(config)));
  }
  if (weight_bits(config) != 0) {
    WeightPacker packer(config, context.evaluator);
    packer.warn_if_idle(graph, context.reporter);
    graph = packer.run(graph, context.reporter);
  }
  graph = fuse(graph, context);
  if (!narrows_to_fp16(config)) return {narrow_floats(graph, config, context), {}};
  graph = with_every_value_named(graph, context.evaluator);
  const KeptWide kept = beyond_half_range(graph, probe_peaks(graph, config, context, host), context.reporter);
  return {narrow_floats(graph, config, context, kept), {}};
}

}  // namespace kiln
