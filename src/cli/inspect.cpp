#include "cli/command.hpp"
#include "cli/description.hpp"
#include "cli/settings.hpp"

namespace kiln::cli {
namespace {

Result inspect_engine(const Arguments& arguments) {
  const Engine engine = open_engine(arguments);
  return {engine.summary(), engine_json(engine)};
}

}  // namespace

Command inspect_command() {
  return {"inspect",
          "Show the inputs, outputs and layers of an engine or a model",
          "kiln inspect resnet50.kiln",
          Settings::kLoadOrBuild,
          {{"ENGINE", "", "An engine file, or a model", true}},
          inspect_engine};
}

}  // namespace kiln::cli
