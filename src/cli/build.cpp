#include <chrono>
#include <filesystem>

#include "cli/command.hpp"
#include "cli/console.hpp"
#include "cli/description.hpp"
#include "cli/settings.hpp"
#include "support/files.hpp"
#include "support/format.hpp"

namespace kiln::cli {
namespace {

Result build_engine(const Arguments& arguments) {
  BuildRequest request = request_of(arguments);
  request.input_model = arguments.text("MODEL", request.input_model);
  set_run_shapes(arguments, true, request.config);
  const bool is_request = arguments.has("--config") || arguments.on("--config-from-env");
  if (request.input_model.empty() && !is_request) throw UsageError("MODEL is required");

  const ProgressScope progress;
  if (!arguments.has("--output")) {
    if (request.destination.export_path.empty()) {
      throw UsageError("say where the engine goes, with -o ENGINE or a request's 'export_path'");
    }
    return published_result(request.run());
  }
  if (!request.destination.export_path.empty()) {
    request.config.log(LogLevel::kWarning, "-o takes the place of 'export_path', so nothing is published");
  }
  const std::string path = arguments.text("--output");
  check_writable(path);
  const auto start = std::chrono::steady_clock::now();
  const Engine engine = request.build();
  engine.save(path);
  const double seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  const std::size_t bytes = std::filesystem::file_size(path);

  Result result{format("Built {} for {} in {:.1f} s: {} layers, {}\n", printable(path), engine.device(), seconds,
                       engine.layers().size(), format_bytes(bytes)),
                {{"engine", path}, {"bytes", bytes}, {"seconds", seconds}}};
  result.json.update(engine_json(engine));
  return result;
}

}  // namespace

Command build_command() {
  return {"build",
          "Compile a model into an engine file",
          "kiln build resnet50.onnx -o resnet50.kiln --precision fp16 --max-batch-size 32\n"
          "  kiln build --config request.json",
          Settings::kBuild,
          {{"MODEL", "", "An ONNX, TensorFlow, MXNet or Paddle model: a file, a folder or a checkpoint's prefix"},
           {"-o,--output", "ENGINE", "The file to write"},
           {"--shapes", "NAME:AxB,...", "The one shape of each input; -1 leaves a size open"}},
          build_engine};
}

}  // namespace kiln::cli
