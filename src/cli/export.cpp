#include <filesystem>

#include "cli/command.hpp"
#include "cli/description.hpp"
#include "cli/settings.hpp"
#include "kiln/export.hpp"
#include "kiln/repository.hpp"
#include "support/files.hpp"
#include "support/format.hpp"

namespace kiln::cli {
namespace {

Result export_to_repository(const Arguments& arguments) {
  Destination destination;
  destination.export_path = arguments.text("--output");
  destination.model_name = arguments.text("--model-name", std::filesystem::path(arguments.text("ENGINE")).stem());
  if (arguments.has("--version")) destination.version = arguments.count("--version", 1, 1'000'000'000'000'000);
  for (const std::string& text : arguments.all("--input-formats")) {
    for (const std::string& label : split_items(text))
      destination.input_formats.push_back(label == "null" ? "" : label);
  }
  return published_result(publish(open_engine(arguments), destination, config_of(arguments).log));
}

Result export_engine(const Arguments& arguments) {
  const std::string kind = lowercase(arguments.text("--format")), path = arguments.text("--output");
  if (kind == "triton") return export_to_repository(arguments);
  if (kind != "onnx") throw UsageError(format("--format is onnx or triton, not '{}'", printable(kind)));
  for (const char* flag : {"--model-name", "--version", "--input-formats"}) {
    if (arguments.has(flag)) throw UsageError(format("{} is for --format triton", flag));
  }
  check_writable(path);
  export_onnx(open_engine(arguments), path);
  return {format("Wrote {}\n", printable(path)), {{"path", path}}};
}

}  // namespace

Command export_command() {
  return {
      "export",
      "Write an engine as a typed ONNX model, or into a Triton model repository",
      "kiln export resnet50.kiln --format triton -o models",
      Settings::kLoad,
      {{"ENGINE", "", "An engine file", true},
       {"--format", "onnx|triton", "What to write", true},
       {"-o,--output", "PATH", "The ONNX file, or the repository's folder", true},
       {"--model-name", "NAME", "The name in the repository (default: the engine file's)"},
       {"--version", "N", "The version to add (default: the highest plus one)"},
       {"--input-formats", "LABEL,...", "channels_first, channels_last or null for each input; nothing is converted"}},
      export_engine};
}

}  // namespace kiln::cli
