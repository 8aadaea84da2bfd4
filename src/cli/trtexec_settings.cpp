#include "cli/trtexec_settings.hpp"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <optional>

#include "cli/console.hpp"
#include "cli/settings.hpp"
#include "cli/trtexec_flags.hpp"
#include "support/files.hpp"
#include "support/format.hpp"

namespace kiln::cli {
namespace {

constexpr const char* kTrtexecBuildFlags[] = {"--fp16",
                                              "--bf16",
                                              "--int8",
                                              "--fp8",
                                              "--best",
                                              "--noTF32",
                                              "--stronglyTyped",
                                              "--calib",
                                              "--minShapes",
                                              "--optShapes",
                                              "--maxShapes",
                                              "--layerPrecisions",
                                              "--layerOutputTypes",
                                              "--precisionConstraints",
                                              "--memPoolSize",
                                              "--workspace",
                                              "--builderOptimizationLevel",
                                              "--timingCacheFile",
                                              "--noBuilderCache"};

/// Empty for the model's own.
std::optional<Precision> trtexec_precision(const Arguments& flags) {
  const Precision wide = flags.on("--noTF32") ? Precision::kFp32 : Precision::kTf32;
  Precision precision = flags.on("--fp16") ? Precision::kFp16 : flags.on("--bf16") ? Precision::kBf16 : wide;
  if (flags.on("--int8") || flags.on("--best")) precision = Precision::kInt8;
  if (flags.on("--fp8")) precision = Precision::kFp8;
  if (!flags.on("--stronglyTyped")) return precision;
  if (precision != wide) trtexec_warning("--stronglyTyped takes the precision from the model, and ignores other flags");
  return {};
}

std::int64_t pool_bytes(const std::string& size) {
  double number = -1;
  const char* end = std::from_chars(size.data(), size.data() + size.size(), number).ptr;
  const std::string unit = *end == '\0' ? "m" : lowercase(end);
  const std::size_t power = std::string_view("bkmg").find(unit[0]);
  const bool known =
      power != std::string_view::npos && (unit.size() == 1 || unit.substr(1) == "ib" || unit.substr(1) == "b");
  const double bytes = known ? std::ldexp(number, 10 * static_cast<int>(power)) : -1;
  if (!(bytes >= 0 && bytes < 0x1p63)) throw UsageError(format("'{}' is not a size such as 512M", printable(size)));
  return static_cast<std::int64_t>(bytes);
}

void set_trtexec_shapes(const Arguments& flags, Config& config) {
  const auto input_named = [&](const std::string& name) -> Input& {
    for (Input& input : config.inputs) {
      if (input.name == name && !name.empty()) return input;
    }
    return config.inputs.emplace_back(Input{.name = name});
  };
  const auto widen = [](std::optional<Ints>& bound, const Ints& shape, const auto& is_beyond) {
    if (!bound || bound->size() != shape.size()) bound = shape;
    for (std::size_t axis = 0; axis < shape.size(); ++axis)
      (*bound)[axis] = std::min((*bound)[axis], shape[axis], is_beyond);
  };
  for (const auto& [name, shape] : shapes_of(flags, "--minShapes")) widen(input_named(name).min, shape, std::less());
  for (const auto& [name, shape] : shapes_of(flags, "--maxShapes")) widen(input_named(name).max, shape, std::greater());
  for (const char* flag : {"--optShapes", "--shapes"}) {
    for (const auto& [name, shape] : shapes_of(flags, flag)) {
      Input& input = input_named(name);
      if (!input.opt && !input.shape) (input.min || input.max ? input.opt : input.shape) = shape;
    }
  }
}

void set_trtexec_layers(const Arguments& flags, Config& config) {
  const std::string constraints = flags.text("--precisionConstraints", "prefer");
  if (constraints != "none" && constraints != "prefer" && constraints != "obey") {
    throw UsageError("--precisionConstraints is none, prefer or obey");
  }
  config.strict_types = constraints == "obey";
  if (constraints == "none" && (flags.has("--layerPrecisions") || flags.has("--layerOutputTypes"))) {
    return trtexec_warning("the layers' precisions are ignored, because --precisionConstraints is none");
  }
  for (const auto& [name, types] : trtexec_pairs(flags, "--layerOutputTypes")) {
    if (types.find("fp32") != std::string::npos) config.layer_precisions[name] = Precision::kFp32;
  }
  for (const auto& [name, type] : trtexec_pairs(flags, "--layerPrecisions")) {
    if (type == "int32" || type == "int64" || type == "bool") continue;  // Such layers keep their types anyway.
    config.layer_precisions[name] =
        with_context([] { return "--layerPrecisions"; }, [&] { return parse_precision(type); });
  }
}

void set_trtexec_tuning(const Arguments& flags, Config& config) {
  if (flags.has("--workspace")) config.max_workspace_bytes = pool_bytes(flags.text("--workspace"));
  for (const auto& [pool, size] : trtexec_pairs(flags, "--memPoolSize")) {
    if (pool == "workspace") {
      config.max_workspace_bytes = pool_bytes(size);
    } else {
      trtexec_warning(format("the memory pool '{}' has no meaning here, and is ignored", printable(pool)));
    }
  }
  if (const std::string level = flags.text("--builderOptimizationLevel", "-1"); level != "-1") {
    config.set("optimization_level", level);
  }
  if (flags.on("--noBuilderCache")) config.timing_cache = "";
  if (config.timing_cache || !flags.has("--timingCacheFile")) return;
  config.timing_cache = flags.text("--timingCacheFile");
  if (is_file(*config.timing_cache)) {
    *config.timing_cache += ".kiln";
    trtexec_warning(format("TensorRT's timings are of no use here; ours go in '{}'", printable(*config.timing_cache)));
  }
}

}  // namespace

Config trtexec_config(const Arguments& flags) {
  Config config;
  report_to_console(config, flags.on("--verbose") ? LogLevel::kDebug : LogLevel::kInfo);
  if (const std::string device = flags.text("--device"); !device.empty()) {
    config.set("device", device.find_first_not_of("0123456789") == std::string::npos ? "cuda:" + device : device);
  }
  if (flags.on("--useCudaGraph") && flags.on("--noCudaGraph")) {
    throw UsageError("give --useCudaGraph or --noCudaGraph, not both");
  }
  config.cuda_graph = !flags.on("--noCudaGraph");
  config.plugins = flags.all("--staticPlugins");
  if (flags.has("--loadEngine")) {
    if (flags.has("--useProfile")) trtexec_warning("an engine here has one profile, so --shapes chooses what is run");
    for (const char* flag : kTrtexecBuildFlags) {
      if (flags.has(flag)) trtexec_warning(format("{} is for a build, and is ignored with --loadEngine", flag));
    }
    return config;
  }
  config.precision = trtexec_precision(flags);
  if (config.precision == Precision::kInt8 || config.precision == Precision::kFp8) {
    config.calibration_cache = flags.text("--calib");
  } else if (flags.has("--calib")) {
    trtexec_warning("--calib is ignored without --int8, --fp8 or --best");
  }
  set_trtexec_shapes(flags, config);
  set_trtexec_layers(flags, config);
  set_trtexec_tuning(flags, config);
  return config;
}

}  // namespace kiln::cli
