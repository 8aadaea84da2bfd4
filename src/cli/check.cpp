#include <algorithm>
#include <cmath>
#include <optional>

#include "cli/command.hpp"
#include "cli/console.hpp"
#include "cli/description.hpp"
#include "cli/feeds.hpp"
#include "cli/settings.hpp"
#include "cli/table.hpp"
#include "kiln/info.hpp"
#include "support/files.hpp"
#include "support/format.hpp"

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
};

/// What rounding to a layer's precision may cost a whole network.
double usual_error(std::string_view precision) {
  const auto has = [&](std::string_view name) { return precision.find(name) != std::string_view::npos; };
  return has("int8") ? 1e-1 : has("bf16") ? 5e-2 : has("fp16") || has("tf32") ? 1e-2 : 1e-4;
}

Limit limit_for(const Engine& engine, const std::string& output, const Arguments& arguments) {
  if (arguments.has("--rtol") || arguments.has("--atol")) {
    return {std::nullopt, arguments.number("--rtol", 0), arguments.number("--atol", 0)};
  }
  const Config config = engine.config();
  for (const std::string& name : {output, std::string()}) {
    if (config.metric == "l2" && config.tolerance.contains(name)) return {config.tolerance.at(name)};
  }
  double error = usual_error(config.precision ? to_string(*config.precision) : "");
  for (const Layer& layer : engine.layers()) error = std::max(error, usual_error(layer.precision));
  return {error};
}

Difference difference_of(const Tensor& expected, const Tensor& actual, const Limit& limit) {
  if (expected.shape() != actual.shape()) return {HUGE_VAL, HUGE_VAL, expected.size() + actual.size()};
  const std::vector<double> wanted = expected.to_doubles(), got = actual.to_doubles();
  Difference difference;
  double errors = 0, norm = 0;
  for (std::size_t at = 0; at < wanted.size(); ++at) {
    if (std::isfinite(wanted[at])) norm += wanted[at] * wanted[at];
    if (wanted[at] == got[at] || (std::isnan(wanted[at]) && std::isnan(got[at]))) continue;
    const bool finite = std::isfinite(got[at] - wanted[at]);
    const double error = finite ? std::abs(got[at] - wanted[at]) : HUGE_VAL;
    errors += error * error;
    difference.max_abs = std::max(difference.max_abs, error);
    difference.strays += !finite || error > limit.atol + limit.rtol * std::abs(wanted[at]);
  }
  difference.l2 = std::sqrt(norm > 0 ? errors / norm : errors);
  return difference;
}

/// The model with the engine's inputs and outputs, in FP32 and with no optimisation.
Engine build_baseline(const Engine& engine, const Arguments& arguments) {
  const Config built = engine.config(), given = config_of(arguments);
  Config config{.device = arguments.text("--against-device", "reference"), .precision = Precision::kFp32};
  config.inputs = built.inputs;
  config.dims = built.dims;
  config.max_batch_size = built.max_batch_size;
  config.outputs = built.outputs;
  config.constants = built.constants;
  config.params = arguments.text("--against-params");
  config.signature = built.signature;
  config.tags = built.tags;
  config.plugins = given.plugins;
  config.log = given.log;
  config.progress = given.progress;
  for (const PassInfo& pass : passes()) config.disable_passes.push_back(pass.name);
  return build(arguments.text("--against"), config);
}

bool holds_arrays(const std::string& path) {
  return is_file(path) && (data_format(path) == DataFormat::kNpy || data_format(path) == DataFormat::kNpz);
}

Outputs read_expected(const std::string& path, const Outputs& actual) {
  Outputs expected;
  for (const NamedTensor& array : read_arrays(path)) {
    expected.names.push_back(array.name);
    expected.tensors.push_back(array.tensor);
  }
  if (expected.size() == 1 && actual.size() == 1) expected.names = actual.names;
  return expected;
}

void compare_outputs(const Engine& engine, const Outputs& expected, const Outputs& actual, const Arguments& arguments,
                     Result& result) {
  Table table({"output", ">relative L2", ">max abs", "limit", ""});
  for (const std::string& name : actual.names) {
    const Tensor& wanted = with_context([&] { return printable(arguments.text("--against")); },
                                        [&]() -> const Tensor& { return expected[name]; });
    const Limit limit = limit_for(engine, name, arguments);
    const Difference difference = difference_of(wanted, actual[name], limit);
    const bool passed = limit.l2 ? difference.l2 <= *limit.l2 : difference.strays == 0;
    std::string verdict = passed ? "ok" : limit.l2 ? "FAILED" : format("FAILED in {} elements", difference.strays);
    if (wanted.shape() != actual[name].shape()) {
      verdict = format("FAILED: shape {}, not {}", to_string(actual[name].shape()), to_string(wanted.shape()));
    }
    table.add({name, format("{:.3g}", difference.l2), format("{:.3g}", difference.max_abs),
               limit.l2 ? format("L2 {:g}", *limit.l2) : format("rtol {:g}, atol {:g}", limit.rtol, limit.atol),
               verdict});
    result.json["outputs"][name] = {
        {"relative_l2", difference.l2}, {"max_abs", difference.max_abs}, {"passed", passed}};
    if (!passed) result.status = 1;
  }
  result.text += table.text();
}

Result check_engine(const Arguments& arguments) {
  const ProgressScope progress;
  const std::string against = arguments.text("--against");
  const Engine engine = open_engine(arguments);
  const Feeds feeds = read_or_generate_feeds(engine, arguments);
  const Outputs actual = engine.run(views_of(feeds));
  const std::optional<Engine> baseline =
      holds_arrays(against) ? std::nullopt : std::optional(build_baseline(engine, arguments));
  const Outputs expected = baseline ? baseline->run(views_of(feeds)) : read_expected(against, actual);

  Result result{format("Inputs: {}{}\n", describe(feeds), arguments.has("--input") ? "" : " (random)")};
  compare_outputs(engine, expected, actual, arguments, result);
  result.text += measured_errors_text(engine) + (result.status == 0 ? "Passed.\n" : "Failed.\n");
  result.json["precision_report"] = engine_json(engine)["precision_report"];
  result.json["passed"] = result.status == 0;
  return result;
}

}  // namespace

Command check_command() {
  return {"check",
          "Compare an engine's answers with its model's",
          "kiln check resnet50.kiln --against resnet50.onnx --input x=images.npy",
          Settings::kLoadOrBuild,
          {{"ENGINE", "", "An engine file, or a model", true},
           {"--against", "MODEL", "The model, run unoptimised in FP32; or an .npz file of the expected outputs", true},
           {"--against-device", "DEVICE", "Where that model runs (default: reference; cpu is quicker)"},
           {"--against-params", "FILE", "That model's parameters, if they are not beside it"},
           input_option(),
           shapes_option(),
           {"--rtol", "R", "Demand |error| <= A + R * |expected| of every element, in place of a relative L2 limit"},
           {"--atol", "A", "See --rtol"}},
          check_engine};
}

}  // namespace kiln::cli
