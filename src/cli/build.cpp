#include <chrono>
#include <filesystem>

#include "cli/command.hpp"
#include "cli/console.hpp"
#include "cli/description.hpp"
#include "cli/settings.hpp"
#include "support/format.hpp"

namespace kiln::cli {
namespace {

Result build_engine(const Arguments& arguments) {
  if (!arguments.has("MODEL")) throw UsageError("MODEL is required");
  if (!arguments.has("--output")) throw UsageError("say where the engine goes, with -o ENGINE");
  const std::string model = arguments.text("MODEL"), path = arguments.text("--output");
  Config config = config_of(arguments);
  set_run_shapes(arguments, true, config);
  check_writable(path, {model, config.params});

  const ProgressScope progress;
  const auto start = std::chrono::steady_clock::now();
  const Engine engine = build(model, config);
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
          "kiln build resnet50.onnx -o resnet50.kiln --precision fp16 --max-batch-size 32",
          Settings::kBuild,
          {{"MODEL", "", "An ONNX, TensorFlow, MXNet or Paddle model: a file, a folder or a checkpoint's prefix"},
           {"-o,--output", "ENGINE", "The file to write"},
           {"--shapes", "NAME:AxB,...", "The one shape of each input; -1 leaves a size open"}},
          build_engine};
}

}  // namespace kiln::cli
