#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "kiln/calibration.hpp"
#include "kiln/log.hpp"
#include "kiln/tensor.hpp"

namespace kiln {

struct CustomOp;

enum class Precision { kFp32, kTf32, kFp16, kBf16, kInt8, kFp8 };

std::string_view to_string(Precision precision);
/// Accepts "fp16" and the like in any case.
Precision parse_precision(std::string_view name);

/// The sizes that one dimension may take, and the one to tune for (midway if unset).
struct DimRange {
  std::int64_t min = 1;
  std::optional<std::int64_t> opt;
  std::int64_t max = 1;

  bool operator==(const DimRange&) const = default;
};

/// What the caller will feed to one input. Only `shape`, `min` and `max` ever reject a shape.
struct Input {
  std::string name;           ///< Unnamed inputs go by position.
  std::optional<Ints> shape;  ///< -1 leaves a dimension open.
  std::optional<Ints> min, opt, max;
  std::vector<Tensor> samples;  ///< Real arrays, whose shapes steer tuning.
  std::optional<DType> dtype;   ///< The type that the caller passes; the engine converts it to the model's.
  std::string format;           ///< "nhwc" or "nchw": the caller's layout, if the model's may differ.
  std::optional<std::pair<double, double>> value_range;

  /// Random arrays in `value_range`, of the min, opt and max shapes.
  std::vector<Tensor> generate(std::uint64_t seed = 0) const;
  bool operator==(const Input& other) const;
};

/// One row of the table from which the Python, JSON, environment and command-line forms of a setting derive.
struct Setting {
  std::string_view name;
  std::string_view syntax;  ///< How a value is written as text, such as "N"; empty for a switch.
  std::string_view help;
  bool at_load = false;  ///< `load` takes it too.
};

/// Everything that steers a build. docs/settings.md describes each setting.
struct Config {
  std::string device;  ///< Empty: "auto" in a build, and the engine's own kind of device in a load.
  std::optional<Precision> precision;
  std::map<std::string, Precision> layer_precisions;  ///< By node name, pattern with * and ?, or op type.
  bool strict_types = false;
  std::string weight_precision;  ///< "int8" or "int4"; empty leaves weights as `precision` has them.

  Dataset calibration, validation;
  std::optional<std::int64_t> calibration_iters;
  std::string calibrator;  ///< "entropy", "minmax", "percentile" or "mse"; empty chooses by measurement.
  std::shared_ptr<Calibrator> calibrator_object;
  std::string calibration_cache;
  std::optional<Preprocess> preprocess;
  std::map<std::string, double> tolerance;  ///< By output; the empty name stands for every other.
  std::string metric = "l2";                ///< Or "cosine" or "top1".
  MetricFunction metric_function;           ///< Takes the place of `metric`.

  std::vector<Input> inputs;
  std::map<std::string, DimRange> dims;
  std::optional<std::int64_t> max_batch_size;
  std::vector<std::string> outputs;
  std::map<std::string, Tensor> constants;
  /// Inputs, each with the output that feeds it in the next run. `past_key_values.*` and `present.*` pair by
  /// themselves.
  std::map<std::string, std::string> state;
  std::string padding_mask;  ///< The input whose zeros mark positions to skip.
  /// The setting `params`: an MXNet or Paddle model's parameter file, or else its parameters by name.
  std::string params;
  std::map<std::string, Tensor> param_arrays;
  std::string signature;          ///< Of a SavedModel; empty finds it.
  std::vector<std::string> tags;  ///< Of a SavedModel's graph.

  std::vector<std::string> exclude;
  int min_segment_size = 3;
  std::string fallback = "cpu";
  std::vector<std::string> plugins;  ///< Libraries of custom ops.
  std::vector<std::shared_ptr<const CustomOp>> custom_ops;

  std::vector<std::string> disable_passes;
  std::string dump_ir;

  int optimization_level = 3;
  std::int64_t max_workspace_bytes = std::int64_t{1} << 30;
  std::optional<int> threads;
  std::optional<std::string> timing_cache;  ///< A folder; an empty name keeps nothing.
  std::optional<std::int64_t> seed;         ///< Of the model's random ops; without one, the operating system's entropy.
  bool cuda_graph = true;
  bool replan = true;  ///< Whether `load` may choose kernels again when the saved ones do not fit the device.

  LogCallback log;
  ProgressCallback progress;
  /// Called ten times a second while a Loop runs. Throwing from it stops the run.
  std::function<void()> check_interrupt;

  /// From the text of a JSON object, or from a file that holds one.
  static Config from_json(std::string_view json);
  static Config from_json_file(const std::string& path);
  /// From `KILN_` variables and Adlik's bare ones: the process's own, or these.
  static Config from_env();
  static Config from_env(const std::map<std::string, std::string>& variables);

  static std::vector<Setting> settings();
  /// Sets one setting from text, as written on a command line or in the environment.
  void set(std::string_view name, std::string_view text);
  /// Sets every setting that a JSON object names.
  void update_from_json(std::string_view json);
  /// The settings that differ from their defaults.
  std::string to_json() const;
  /// Compares settings, not callbacks.
  bool operator==(const Config& other) const;
};

}  // namespace kiln
