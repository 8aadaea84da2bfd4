#include "cli/baseline.hpp"
#include "cli/command.hpp"
#include "cli/description.hpp"
#include "cli/feeds.hpp"
#include "cli/report.hpp"
#include "cli/settings.hpp"
#include "kiln/custom_op.hpp"
#include "support/files.hpp"

namespace kiln::cli {
namespace {

/// Stands in for a framework, so that an engine that falls back on one can be described, though not run.
std::shared_ptr<const CustomOp> absent_framework() {
  constexpr auto kAbsent = "only the Python package can run the part of this engine that falls back on a framework";
  return std::make_shared<const CustomOp>(CustomOp{
      .name = "*",
      .shape_rule = [](auto&&...) -> std::vector<TensorSpec> { throw Error(kAbsent); },
      .cpu = [](const CustomNode&) -> CustomKernel { return [](const CustomCall&) { throw Error(kAbsent); }; }});
}

Result inspect_engine(const Arguments& arguments) {
  const std::string page = arguments.text("--html");
  for (const std::string flag : {"--input", "--shapes", "--against"}) {
    if (arguments.has(flag) && !arguments.has("--html"))
      throw UsageError(flag + " is for the report that --html writes");
  }
  if (arguments.has("--html")) check_writable(page);
  Config config = config_of(arguments);
  if (is_engine_file(arguments.text("ENGINE"))) config.custom_ops.push_back(absent_framework());
  const Engine engine = open_engine(arguments, config);
  if (arguments.has("--html")) write_file(page, html_report(engine, arguments));
  return {engine.summary(), engine_json(engine)};
}

}  // namespace

Command inspect_command() {
  return {"inspect",
          "Show the inputs, outputs and layers of an engine or a model",
          "kiln inspect resnet50.kiln --html report.html --against resnet50.onnx",
          Settings::kLoadOrBuild,
          with_baseline_options({{"ENGINE", "", "An engine file, or a model", true},
                                 {"--html", "FILE", "Also time the layers, and write a page to look at"},
                                 input_option(),
                                 shapes_option(),
                                 {"--against", "MODEL", "The model that the page's errors are measured against"}}),
          inspect_engine};
}

}  // namespace kiln::cli
