// Model repositories in the layout of NVIDIA's Triton Inference Server, and the build requests that fill them.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "kiln/config.hpp"
#include "kiln/engine.hpp"

namespace kiln {

/// Where in a repository an engine goes.
struct Destination {
  std::string export_path, model_name;
  std::optional<std::int64_t> version;  ///< By default the highest so far, plus one.
  /// A label for each input: "channels_first", "channels_last", or empty for none. Nothing is converted.
  std::vector<std::string> input_formats;
  /// The names by which clients know the inputs and outputs, if not by the engine's.
  std::vector<std::string> input_signatures = {}, output_signatures = {};

  bool operator==(const Destination&) const = default;
};

struct Published {
  std::int64_t version = 0;
  std::string folder, archive;  ///< The version's folder, and the zip archive of the model at that version.
};

/// Adds a version to a repository. It appears whole or not at all, and never replaces another.
Published publish(const Engine& engine, const Destination& destination, const LogCallback& log = {});

/// A model, its settings and its destination, with the keys of Adlik's model compiler.
struct BuildRequest {
  std::string input_model;
  Destination destination;
  Config config;
  /// For each of `config.inputs`, or else of the model's inputs. Either all leave out the batch axis, or none does.
  std::vector<Ints> input_shapes;

  /// From the text of a JSON object, or from a file that holds one.
  static BuildRequest from_json(std::string_view json);
  static BuildRequest from_json_file(const std::string& path);
  /// From the process's environment, or from these variables.
  static BuildRequest from_env();
  static BuildRequest from_env(const std::map<std::string, std::string>& variables);

  /// Builds the model, and needs no destination.
  Engine build() const;
  /// Builds the model and publishes it. If `config.inputs` have names, the destination's lists are in their order.
  Published run() const;
  bool operator==(const BuildRequest&) const = default;
};

}  // namespace kiln
