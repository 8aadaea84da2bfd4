// The one table of settings, from which their Python, JSON, environment and command-line forms derive.
#include "config/settings.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include "config/device_name.hpp"
#include "config/setting_values.hpp"
#include "passes/passes.hpp"
#include "support/format.hpp"
#include "support/numeric.hpp"

namespace kiln {
namespace {

constexpr std::array<std::string_view, 6> kPrecisionNames{"fp32", "tf32", "fp16", "bf16", "int8", "fp8"};
constexpr bool kAtLoad = true;

struct SettingRow {
  Setting setting;
  void (*read)(const Json& json, Config& config);
  Json (*write)(const Config& config);
  void (*copy)(const Config& from, Config& to);
};

template <auto kField>
constexpr SettingRow row(std::string_view name, std::string_view syntax, std::string_view help, bool at_load = false) {
  return {{name, syntax, help, at_load},
          [](const Json& json, Config& config) { setting::read(json, config.*kField); },
          [](const Config& config) { return setting::write(config.*kField); },
          [](const Config& from, Config& to) { to.*kField = from.*kField; }};
}

constexpr std::array kSettingRows{
    row<&Config::device>("device", "NAME", "auto, cpu, cuda, cuda:N or reference", kAtLoad),
    row<&Config::precision>("precision", "NAME", "fp32, tf32, fp16, bf16, int8 or fp8 (default: the model's own)"),
    row<&Config::layer_precisions>("layer_precisions", "NODE=PRECISION,...",
                                   "Precisions by node name, pattern or op type"),
    row<&Config::strict_types>("strict_types", "",
                               "Round to each layer's precision even where the device would compute wider"),
    row<&Config::weight_precision>("weight_precision", "NAME",
                                   "int8 or int4: how matrix products' weights and embedding tables are stored"),
    row<&Config::inputs>("inputs", "NAME[:AxB],...",
                         "The inputs and their shapes; an inner tensor cuts the graph there"),
    row<&Config::dims>("dims", "NAME=MIN:OPT:MAX,...", "Ranges of named dimensions"),
    row<&Config::max_batch_size>("max_batch_size", "N", "Dimension 0 of every input runs from 1 to this"),
    row<&Config::outputs>("outputs", "NAME,...", "The tensors to give, inner ones included"),
    row<&Config::constants>("constants", "NAME=VALUE,...", "Inputs pinned to a value"),
    row<&Config::padding_mask>("padding_mask", "NAME", "The input whose zeros mark padding, which is then skipped"),
    row<&Config::state>("state", "INPUT=OUTPUT,...", "Inputs, each with the output that feeds it in the next run"),
    row<&Config::params>("params", "FILE", "An MXNet or Paddle model's parameters"),
    row<&Config::signature>("signature", "NAME", "A SavedModel's signature"),
    row<&Config::tags>("tags", "TAG,...", "A SavedModel's tags"),
    row<&Config::calibration>("calibration", "PATH",
                              "Sample inputs: an .npy or .npz file, a folder of those or of images, or live"),
    row<&Config::calibration_iters>("calibration_iters", "N", "The batches or live runs to calibrate on"),
    row<&Config::calibrator>("calibrator", "NAME",
                             "entropy, minmax, percentile or mse (default: chosen by measurement)"),
    row<&Config::calibration_cache>("calibration_cache", "FILE",
                                    "Ranges in TensorRT's format: written given data, else read"),
    row<&Config::preprocess>("preprocess", "STEP=VALUE,...",
                             "For images: resize, crop, letterbox, scale, mean, std, channel_order"),
    row<&Config::tolerance>("tolerance", "[OUTPUT=]ERROR,...", "The largest error allowed against FP32"),
    row<&Config::metric>("metric", "NAME", "How that error is measured: l2, cosine or top1"),
    row<&Config::validation>("validation", "PATH", "The data on which overflow and tolerance are judged"),
    row<&Config::exclude>("exclude", "NODE,...", "Node names, patterns or op types to leave to the fallback"),
    row<&Config::min_segment_size>("min_segment_size", "N",
                                   "The fewest nodes that are worth a switch of device (default: 3)"),
    row<&Config::fallback>("fallback", "NAME",
                           "Who runs what the device cannot: cpu, onnxruntime, paddle, mxnet or none"),
    row<&Config::plugins>("plugins", "LIBRARY,...", "Libraries of custom ops", kAtLoad),
    row<&Config::disable_passes>("disable_passes", "NAME,...", "Passes to skip, from `kiln passes`"),
    row<&Config::dump_ir>("dump_ir", "FOLDER", "Write the graph's text there after each pass"),
    row<&Config::optimization_level>("optimization_level", "N",
                                     "0 picks kernels without timing; 5 times the most (default: 3)"),
    row<&Config::max_workspace_bytes>("max_workspace_bytes", "N",
                                      "The limit on a GPU kernel's scratch memory (default: 1 GiB)"),
    row<&Config::threads>("threads", "N", "CPU threads (default: the usable cores)", kAtLoad),
    row<&Config::timing_cache>("timing_cache", "FOLDER", "Where tuning results are kept; empty for nowhere", kAtLoad),
    row<&Config::seed>("seed", "N", "Makes the model's random ops repeatable", kAtLoad),
    row<&Config::cuda_graph>("cuda_graph", "", "Replay a repeated shape as a CUDA graph (default: on)", kAtLoad),
    row<&Config::replan>("replan", "", "Let a load choose kernels again for another device (default: on)", kAtLoad),
};

void require_one_of(const std::string& value, std::initializer_list<std::string_view> choices) {
  if (std::ranges::count(choices, value) > 0) return;
  std::vector<std::string> names(choices.begin(), choices.end());
  std::erase(names, "");
  refuse("'{}' is none of {}", printable(value), join(names));
}

void require_within(std::int64_t value, std::int64_t least, std::int64_t most = Dim::kUnbounded) {
  if (value < least) refuse("it must be at least {}, not {}", least, value);
  if (value > most) refuse("it must be at most {}, not {}", most, value);
}

void validate_input(const Input& input) {
  require_one_of(input.format, {"", "nchw", "nhwc"});
  for (const auto& shape : {input.shape, input.min, input.opt, input.max}) {
    if (shape && std::ranges::any_of(*shape, [](std::int64_t size) { return size < -1; }))
      refuse("{} is not a shape", to_string(*shape));
  }
  if (input.value_range && !(input.value_range->first <= input.value_range->second)) refuse("a value_range is empty");
}

void validate_setting(const Config& config, std::string_view name) {
  if (name == "device") check_device_name(config.device);
  if (name == "inputs") std::ranges::for_each(config.inputs, validate_input);
  if (name == "max_batch_size") require_within(config.max_batch_size.value_or(1), 1);
  if (name == "calibration_iters") require_within(config.calibration_iters.value_or(1), 1);
  if (name == "calibrator") require_one_of(config.calibrator, {"", "entropy", "minmax", "percentile", "mse"});
  if (name == "weight_precision") require_one_of(lowercase(config.weight_precision), {"", "int8", "int4"});
  if (name == "metric") require_one_of(config.metric, {"l2", "cosine", "top1"});
  if (name == "min_segment_size") require_within(config.min_segment_size, 0);
  if (name == "fallback") require_one_of(config.fallback, {"cpu", "onnxruntime", "paddle", "mxnet", "none"});
  if (name == "disable_passes") resolve_pass_names(config.disable_passes);
  if (name == "optimization_level") require_within(config.optimization_level, 0, 5);
  if (name == "max_workspace_bytes") require_within(config.max_workspace_bytes, 0);
  if (name == "threads") require_within(config.threads.value_or(1), 1, 4096);
  if (name == "tolerance" && std::ranges::any_of(config.tolerance, [](const auto& entry) {
        return !(entry.second >= 0) || std::isinf(entry.second);
      })) {
    refuse("it must be a finite number, and not negative");
  }
  if (name == "dims") {
    for (const auto& [dim, range] : config.dims) {
      const std::int64_t opt = range.opt.value_or(range.min);
      if (range.min < 0 || range.min > opt || opt > range.max)
        refuse("'{}' needs 0 <= min <= opt <= max", printable(dim));
    }
  }
}

/// Null gives a setting its default. A refusal leaves `config` as it was.
void set_from_json(Config& config, std::string_view name, const Json& value) {
  const auto* found = std::ranges::find(kSettingRows, name, [](const SettingRow& row) { return row.setting.name; });
  if (found == kSettingRows.end()) {
    std::vector<std::string> names;
    for (const SettingRow& row : kSettingRows) names.emplace_back(row.setting.name);
    refuse("there is no setting '{}'.{}", printable(name), suggestion(name, names));
  }
  Config changed;
  with_context([&] { return name; },
               [&] {
                 if (!value.is_null()) found->read(value, changed);
                 for (std::string* word : {&changed.device, &changed.calibrator, &changed.metric, &changed.fallback})
                   *word = lowercase(*word);
                 for (Input& input : changed.inputs) input.format = lowercase(input.format);
                 validate_setting(changed, name);
               });
  found->copy(changed, config);
}

Config with_settings(Config config, const Json& object) {
  for (const auto& [name, value] : object.items()) set_from_json(config, name, value);
  return config;
}

}  // namespace

std::string_view to_string(Precision precision) { return kPrecisionNames.at(static_cast<std::size_t>(precision)); }

Precision parse_precision(std::string_view name) {
  const auto* found = std::ranges::find(kPrecisionNames, lowercase(name));
  if (found == kPrecisionNames.end()) refuse("'{}' is none of fp32, tf32, fp16, bf16, int8 and fp8", printable(name));
  return static_cast<Precision>(found - kPrecisionNames.begin());
}

bool Input::operator==(const Input& other) const {
  return setting::write(std::vector{*this}) == setting::write(std::vector{other}) &&
         std::ranges::equal(samples, other.samples, same_contents);
}

std::vector<Setting> Config::settings() {
  std::vector<Setting> all;
  for (const SettingRow& row : kSettingRows) all.push_back(row.setting);
  return all;
}

void Config::set(std::string_view name, std::string_view text) { set_from_json(*this, name, text); }

void Config::update_from_json(std::string_view json) {
  Json object = parse_json(json, "the settings' JSON");
  if (!object.is_object()) refuse("the settings must be a JSON object");
  if (object.contains("preprocess") && object["preprocess"].is_object()) {
    object["preprocess"] = parse_in_order(json)["preprocess"].dump();  // The order of its steps is checked.
  }
  *this = with_settings(*this, object);
}

std::string Config::to_json() const {
  const Config defaults;
  Json object = Json::object();
  for (const SettingRow& row : kSettingRows) {
    Json value = row.write(*this);
    if (value == row.write(defaults)) continue;
    const bool is_one_number = row.setting.name == "tolerance" && value.size() == 1 && value.contains("");
    object[std::string(row.setting.name)] = is_one_number ? value[""] : value;
  }
  nlohmann::ordered_json ordered = object;
  if (preprocess) ordered["preprocess"] = parse_in_order(preprocess->to_json());
  return ordered.dump(-1, ' ', false, Json::error_handler_t::replace);
}

Config saved_settings(std::string_view json) { return with_settings({}, parse_json(json, "the settings' JSON")); }

bool Config::operator==(const Config& other) const {
  const auto same_param = [](const auto& a, const auto& b) {
    return a.first == b.first && same_contents(a.second, b.second);
  };
  return std::ranges::all_of(kSettingRows,
                             [&](const SettingRow& row) { return row.write(*this) == row.write(other); }) &&
         inputs == other.inputs && calibration == other.calibration && validation == other.validation &&
         calibrator_object == other.calibrator_object && custom_ops == other.custom_ops &&
         std::ranges::equal(param_arrays, other.param_arrays, same_param);
}

void validate(const Config& config) {
  for (const SettingRow& row : kSettingRows) {
    with_context([&] { return row.setting.name; }, [&] { validate_setting(config, row.setting.name); });
  }
}

Config without_data(Config config) {
  config.calibration.open = config.validation.open = nullptr;
  config.calibrator_object = nullptr;
  config.metric_function = nullptr;
  config.param_arrays.clear();
  for (Input& input : config.inputs) input.samples.clear();
  for (auto& [name, value] : config.constants) value = Tensor::copy_of(value.view());
  return config;
}

Config portable_settings(const Config& config) {
  Config kept = config;
  take_load_settings({}, kept);
  kept.calibration = kept.validation = {};
  kept.params = kept.calibration_cache = kept.dump_ir = "";
  return kept;
}

void check_load_settings(const Config& given) {
  validate(given);
  const Config defaults;
  for (const SettingRow& row : kSettingRows) {
    if (!row.setting.at_load && row.write(given) != row.write(defaults)) {
      refuse("`{}` is a setting of a build, and cannot change at load", row.setting.name);
    }
  }
}

void take_load_settings(const Config& given, Config& saved) {
  const std::optional<std::int64_t> seed = given.seed ? given.seed : saved.seed;
  for (const SettingRow& row : kSettingRows) {
    if (row.setting.at_load) row.copy(given, saved);
  }
  saved.seed = seed;
  saved.custom_ops = given.custom_ops;
  saved.log = given.log;
  saved.progress = given.progress;
  saved.check_interrupt = given.check_interrupt;
}

}  // namespace kiln
