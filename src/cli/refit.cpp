#include <utility>

#include "cli/command.hpp"
#include "cli/console.hpp"
#include "cli/settings.hpp"
#include "support/files.hpp"
#include "support/format.hpp"

namespace kiln::cli {
namespace {

Result refit_engine(const Arguments& arguments) {
  const std::string weights = arguments.text("WEIGHTS"), path = arguments.text("--output");
  const ProgressScope progress;
  Config config = config_of(arguments);
  const Dataset calibration = std::exchange(config.calibration, {});
  Engine engine = load(arguments.text("ENGINE"), config);
  JobFiles::forget_read(arguments.text("ENGINE"));
  check_writable(path);
  engine.refit(weights, calibration);
  engine.save(path);
  return {format("Wrote {} with the weights of {}\n", printable(path), printable(weights)),
          {{"engine", path}, {"weights", weights}}};
}

}  // namespace

Command refit_command() {
  return {"refit",
          "Put new weights into an engine, without tuning it again",
          "kiln refit resnet50.kiln retrained.onnx -o resnet50.kiln",
          Settings::kLoad,
          {{"ENGINE", "", "An engine file", true},
           {"WEIGHTS", "", "A model or parameter file, or an .npz or .safetensors file", true},
           {"--calibration", "PATH", "Sample inputs, on which 8-bit ranges are measured and a tolerance is met again"},
           {"-o,--output", "ENGINE", "The file to write, which may be the same", true}},
          refit_engine};
}

}  // namespace kiln::cli
