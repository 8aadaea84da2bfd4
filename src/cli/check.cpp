#include <algorithm>
#include <cmath>
#include <optional>

#include "cli/baseline.hpp"
#include "cli/command.hpp"
#include "cli/console.hpp"
#include "cli/description.hpp"
#include "cli/feeds.hpp"
#include "cli/settings.hpp"
#include "cli/trials.hpp"
#include "kiln/inspection.hpp"
#include "support/files.hpp"
#include "support/format.hpp"
#include "support/table.hpp"

namespace kiln::cli {
namespace {

/// An output passes if its relative L2 error is within `l2`, or else, if that is unset, every element is close.
struct Limit {
  std::optional<double> l2;
  double rtol = 0, atol = 0;
};

struct Difference {
  double l2 = 0, max_abs = 0;
  std::int64_t strays = 0;  ///< Elements beyond `atol + rtol * |expected|`.
  std::string flaw = {};    ///< What fails it, whatever the limit.
};

Limit limit_for(const Engine& engine, const std::string& output, const Arguments& arguments) {
  if (arguments.has("--rtol") || arguments.has("--atol")) {
    return {std::nullopt, arguments.number("--rtol", 0), arguments.number("--atol", 0)};
  }
  const Config config = engine.config();
  for (const std::string& name : {output, std::string()}) {
    if (config.metric == "l2" && config.tolerance.contains(name)) return {config.tolerance.at(name)};
  }
  return {usual_error(engine)};
}

void add_difference(const Tensor& expected, const Tensor& actual, const Limit& limit, Difference& difference) {
  if (expected.shape() != actual.shape()) {
    difference = {HUGE_VAL, HUGE_VAL, expected.size() + actual.size(),
                  format("shape {}, not {}", to_string(actual.shape()), to_string(expected.shape()))};
    return;
  }
  const std::vector<double> wanted = expected.to_doubles(), got = actual.to_doubles();
  for (std::size_t at = 0; at < wanted.size(); ++at) {
    if (wanted[at] == got[at] || (std::isnan(wanted[at]) && std::isnan(got[at]))) continue;
    const bool finite = std::isfinite(got[at] - wanted[at]);
    const double error = finite ? std::abs(got[at] - wanted[at]) : HUGE_VAL;
    if (!finite) difference.l2 = HUGE_VAL;
    difference.max_abs = std::max(difference.max_abs, error);
    difference.strays += !finite || error > limit.atol + limit.rtol * std::abs(wanted[at]);
  }
}

bool holds_arrays(const std::string& path) {
  return is_file(path) && (data_format(path) == DataFormat::kNpy || data_format(path) == DataFormat::kNpz);
}

Outputs read_expected(const std::string& path, const Engine& engine) {
  Outputs expected;
  for (const NamedTensor& array : read_arrays(path)) {
    expected.names.push_back(array.name);
    expected.tensors.push_back(array.tensor);
  }
  if (expected.size() == 1 && engine.outputs().size() == 1) expected.names = {engine.outputs()[0].name};
  return expected;
}

/// An engine, and its answers to the trials.
struct Candidate {
  Engine engine;
  std::vector<Outputs> answers = {};
  std::vector<double> errors = {};  ///< By output.
};

Candidate try_engine(const Engine& engine, const Trials& trials, const Arguments& arguments) {
  Candidate candidate{engine};
  for (const Feeds& feeds : trials.feeds) candidate.answers.push_back(engine.run(views_of(feeds)));
  candidate.errors = with_context([&] { return printable(arguments.text("--against")); },
                                  [&] { return output_errors(engine, trials.expected, candidate.answers); });
  return candidate;
}

/// A CPU computes a narrow engine in FP32, which hides what the same file does on a GPU. So the worse of the two
/// counts.
Candidate worse_rounding(const Engine& engine, const Trials& trials, const Arguments& arguments, Result& result) {
  Candidate own = try_engine(engine, trials, arguments);
  const std::optional<Engine> strict = rounding_as_gpu(engine);
  if (!strict) return own;
  try {
    Candidate rounded = try_engine(*strict, trials, arguments);
    if (std::ranges::max(rounded.errors) < std::ranges::max(own.errors)) return own;
    result.text += "Tensors are rounded as a GPU would round them.\n";
    return rounded;
  } catch (const ValueError& error) {
    result.text += format("FAILED with tensors rounded as a GPU would round them: {}\n", error.what());
    result.json["fault"] = error.what();
    result.status = 1;
    return own;
  }
}

void compare_outputs(const Candidate& candidate, const Trials& trials, bool is_made_up, const Arguments& arguments,
                     Result& result) {
  TableRows table{{"output", ">relative L2", ">max abs", "limit", ""}};
  for (auto error = candidate.errors.begin(); const TensorSpec& output : candidate.engine.outputs()) {
    const std::string& name = output.name;
    const Limit limit = limit_for(candidate.engine, name, arguments);
    Difference difference{*error++};
    for (std::size_t run = 0; run < trials.feeds.size(); ++run) {
      add_difference(trials.expected[run][name], candidate.answers[run][name], limit, difference);
    }
    const bool is_close = limit.l2 ? difference.l2 <= *limit.l2 : difference.strays == 0;
    if (const std::string why = why_vacuous(trials, output, is_made_up); is_close && !why.empty()) {
      difference.flaw = format("nothing to compare, since {}; give --input data that shows more", why);
    }
    const bool passed = is_close && difference.flaw.empty();
    const std::string verdict = passed                     ? "ok"
                                : !difference.flaw.empty() ? "FAILED: " + difference.flaw
                                : limit.l2                 ? "FAILED"
                                                           : format("FAILED in {} elements", difference.strays);
    table.push_back({name, format("{:.3g}", difference.l2), format("{:.3g}", difference.max_abs),
                     limit.l2 ? format("L2 {:g}", *limit.l2) : format("rtol {:g}, atol {:g}", limit.rtol, limit.atol),
                     verdict});
    result.json["outputs"][name] = {
        {"relative_l2", error_json(difference.l2)}, {"max_abs", error_json(difference.max_abs)}, {"passed", passed}};
    if (!passed) result.status = 1;
  }
  result.text += format_table(table);
}

/// The inputs on which the engine is furthest from the model.
const Feeds& worst_feeds(const Candidate& candidate, const Trials& trials) {
  std::vector<double> errors;
  for (std::size_t run = 0; run < trials.feeds.size(); ++run) {
    errors.push_back(
        std::ranges::max(output_errors(candidate.engine, {&trials.expected[run], 1}, {&candidate.answers[run], 1})));
  }
  return trials.feeds[std::ranges::max_element(errors) - errors.begin()];
}

void compare_layers(const Engine& engine, const Engine& baseline, const Feeds& feeds, const Arguments& arguments,
                    Result& result) {
  const std::vector<Layer> layers = engine.layers();
  const std::vector<std::optional<double>> errors = layer_errors(engine, baseline, views_of(feeds));
  double limit = HUGE_VAL;
  for (const TensorSpec& output : engine.outputs()) {
    const Limit given = limit_for(engine, output.name, arguments);
    limit = std::min(limit, given.l2.value_or(given.rtol > 0 ? given.rtol : given.atol));
  }
  TableRows table{{">#", "layer", "op", "precision", ">relative L2"}};
  for (std::size_t index = 0; index < layers.size(); ++index) {
    const Layer& layer = layers[index];
    table.push_back({format("{}", index), layer.name, layer.op, layer.precision,
                     errors[index] ? format("{:.3g}", *errors[index]) : "-"});
    result.json["layers"].emplace_back(layer_json(layer))["relative_l2"] = error_json(errors[index]);
  }
  if (arguments.on("--layers")) result.text += "\n" + format_table(table);
  const std::size_t first = std::ranges::find_if(errors, [&](auto error) { return error > limit; }) - errors.begin();
  if (result.status == 0 || first == layers.size()) return;
  result.text +=
      format("The first layer that strays is #{} '{}' ({}, {}), with relative L2 error {:.3g}\n", first,
             printable(layers[first].name), printable(layers[first].op), layers[first].precision, *errors[first]);
  result.json["first_stray_layer"] = layers[first].name;
}

/// What a build under `tolerance` measured of each layer.
std::string layer_effects_text(const Engine& engine) {
  const PrecisionReport report = engine.precision_report();
  TableRows table{{"layer", "precision", ">outputs' error when it alone is narrow"}};
  for (const auto& layer : report.layers) table.push_back({layer.name, layer.precision, format("{:.3g}", layer.error)});
  return report.layers.empty() ? "" : "\n" + format_table(table);
}

Result check_engine(const Arguments& arguments) {
  const ProgressScope progress;
  const std::string against = arguments.text("--against");
  const Engine engine = open_engine(arguments);
  const FeedMaker maker(engine, arguments);
  const std::optional<Engine> baseline =
      holds_arrays(against) ? std::nullopt : std::optional(build_baseline(against, engine, arguments));
  if (!baseline && arguments.on("--layers")) throw UsageError("--layers needs a model after --against");
  const Trials trials = baseline ? run_baseline(*baseline, engine, maker)
                                 : Trials{{maker.make({.small_ids = true})}, {read_expected(against, engine)}};

  Result result{format("Inputs: {}{}\n", describe(trials.feeds[0]), arguments.has("--input") ? "" : " (random)")};
  const Candidate candidate = worse_rounding(engine, trials, arguments, result);
  compare_outputs(candidate, trials, maker.makes_any_up(), arguments, result);
  if (baseline && (result.status != 0 || arguments.on("--layers"))) {
    compare_layers(candidate.engine, *baseline, worst_feeds(candidate, trials), arguments, result);
  }
  result.text +=
      layer_effects_text(engine) + measured_errors_text(engine) + (result.status == 0 ? "Passed.\n" : "Failed.\n");
  result.json["precision_report"] = engine_json(engine)["precision_report"];
  result.json["passed"] = result.status == 0;
  return result;
}

}  // namespace

Command check_command() {
  return {
      "check",
      "Compare an engine's answers with its model's",
      "kiln check resnet50.kiln --against resnet50.onnx --input x=images.npy",
      Settings::kLoadOrBuild,
      with_baseline_options(
          {{"ENGINE", "", "An engine file, or a model", true},
           input_option(),
           shapes_option(),
           {"--rtol", "R", "Demand |error| <= A + R * |expected| of every element, in place of a relative L2 limit"},
           {"--atol", "A", "See --rtol"},
           {"--layers", "", "Print each layer's error; a failed check always names the first that strays"},
           {"--against", "MODEL", "The model, run unoptimised in FP32; or an .npz file of the expected outputs",
            true}}),
      check_engine};
}

}  // namespace kiln::cli
