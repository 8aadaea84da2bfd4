#include "cli/trtexec_flags.hpp"

#include <algorithm>
#include <cstdio>

#include "cli/settings.hpp"
#include "support/format.hpp"
#include "support/table.hpp"

namespace kiln::cli {
namespace {

struct TrtexecFlag {
  std::string_view name, syntax, help;
};

constexpr TrtexecFlag kTrtexecFlags[] = {
    {"onnx", "FILE", "The model, in any format that Tensorkiln reads"},
    {"saveEngine", "FILE", "Write the engine"},
    {"loadEngine", "FILE", "Run a saved Tensorkiln engine"},
    {"fp16", "", "precision fp16"},
    {"bf16", "", "precision bf16"},
    {"int8", "", "precision int8; with no scales, for timing only"},
    {"best", "", "As --int8, but fp16 if there are no scales and the results are kept"},
    {"noTF32", "", "precision fp32, in place of tf32"},
    {"stronglyTyped", "", "The model's own precision"},
    {"calib", "FILE", "calibration_cache"},
    {"minShapes", "NAME:AxB,...", "The smallest shapes"},
    {"optShapes", "NAME:AxB,...", "The shapes to tune for; alone, the only ones"},
    {"maxShapes", "NAME:AxB,...", "The largest shapes"},
    {"shapes", "NAME:AxB,...", "The shapes to run; alone, the only ones"},
    {"memPoolSize", "workspace:N[B|K|M|G]", "max_workspace_bytes, in MiB by default"},
    {"workspace", "N", "The same"},
    {"builderOptimizationLevel", "N", "optimization_level"},
    {"timingCacheFile", "PATH", "timing_cache, which is a folder"},
    {"useCudaGraph", "", "cuda_graph, which is on by default"},
    {"noCudaGraph", "", "Turn it off"},
    {"layerPrecisions", "NAME:TYPE,...", "layer_precisions"},
    {"precisionConstraints", "none|prefer|obey", "obey is strict_types; none drops --layerPrecisions"},
    {"loadInputs", "NAME:FILE,...", "Raw elements, or .npy files, in place of random inputs"},
    {"dumpOutput", "", "Print the outputs"},
    {"exportOutput", "FILE", "Write the outputs as JSON"},
    {"dumpProfile", "", "Print each layer's time"},
    {"exportProfile", "FILE", "Write each layer's time as JSON"},
    {"dumpLayerInfo", "", "Print the layers"},
    {"exportLayerInfo", "FILE", "Write the layers as JSON"},
    {"exportTimes", "FILE", "Write each run's time as JSON"},
    {"warmUp", "MS", "Run this long before measuring (default: 200)"},
    {"duration", "SECONDS", "Measure for at least this long (default: 3)"},
    {"iterations", "N", "Measure at least this many runs (default: 10)"},
    {"infStreams", "N", "How many runs are in flight at once"},
    {"skipInference", "", "Only build"},
    {"refit", "", "Needs nothing: every engine can be refitted"},
    {"device", "N", "cuda:N; or one of our devices, such as cpu"},
    {"verbose", "", "Print every message"},
    {"json", "", "Print the results as JSON"},
};

constexpr std::pair<std::string_view, std::string_view> kOlderNames[] = {{"streams", "infStreams"},
                                                                         {"buildOnly", "skipInference"}};

/// These steer TensorRT's own search, packaging or way of measuring.
constexpr std::string_view kIdleFlags =
    " allocationStrategy allowGPUFallback allowWeightStreaming avgRuns avgTiming directIO dumpOptimizationProfile "
    "dumpRefit errorOnTimingCacheMiss excludeLeanRuntime explicitBatch exposeDMA hardwareCompatibilityLevel heuristic "
    "idleTime ignoreParsedPluginLibs leanDLLPath maxAuxStreams maxTactics minTiming monitorMemory noBuilderCache "
    "noCompilationCache noDataTransfers nvtxMode percentile persistentCacheRatio pluginInstanceNorm preview "
    "profilingVerbosity runtimePlatform separateProfileRun sleepTime stripWeights tacticSources tempdir "
    "tempfileControls threads tilingOptimizationLevel useManagedMemory useRuntime useSpinWait vc versionCompatible "
    "weightStreamingBudget ";
constexpr std::string_view kRefusedFlags =
    " batch buildDLAStandalone calibProfile consistency deploy dumpRawBindingsToFile dynamicPlugins fp8 "
    "getPlanVersionOnly "
    "inputIOFormats int4 layerDeviceTypes layerOutputTypes markDebug maxBatch maxShapesCalib minShapesCalib model "
    "optShapesCalib output outputIOFormats plugins profile restricted safe saveDebugTensors setPluginsToSerialize "
    "sparsity staticPlugins stripAllWeights uff uffInput useDLACore useProfile ";

bool is_listed(std::string_view list, const std::string& name) {
  return list.find(" " + name + " ") != std::string_view::npos;
}

/// Whether the value of a flag that we refuse asks for nothing that shows in the results.
bool is_harmless(const std::string& name, const std::string& value) {
  if (name == "sparsity") return value == "disable" || value == "enable";
  if (name == "useProfile" || name == "calibProfile") return value == "0";
  const auto is_plain = [](const std::string& item) { return item == "fp32:chw"; };
  return name.ends_with("IOFormats") && std::ranges::all_of(split_items(value), is_plain);
}

[[noreturn]] void refuse_unknown_trtexec_flag(const std::string& word, const std::string& name) {
  if (name.empty()) throw UsageError(format("'{}' is not a flag; trtexec writes --flag=value", printable(word)));
  std::vector<std::string> known;
  for (const TrtexecFlag& flag : kTrtexecFlags) known.push_back(format("--{}", flag.name));
  throw UsageError(format("there is no flag --{}.{}", printable(name), suggestion("--" + name, known)));
}

}  // namespace

Arguments parse_trtexec(const std::vector<std::string>& words) {
  Arguments flags;
  for (const std::string& word : words) {
    const std::size_t equals = word.find('=');
    std::string name = word.starts_with("--") ? word.substr(0, equals).substr(2) : "";
    const std::string value = equals == std::string::npos ? "" : word.substr(equals + 1);
    for (const auto& [older, newer] : kOlderNames) name = name == older ? newer : name;
    if (const auto* flag = std::ranges::find(kTrtexecFlags, name, &TrtexecFlag::name);
        flag != std::end(kTrtexecFlags)) {
      if (!flag->syntax.empty() && value.empty()) throw UsageError(format("write --{}={}", name, flag->syntax));
      flags.values["--" + name].push_back(value.empty() ? "true" : value);
    } else if (is_listed(kIdleFlags, name) || is_harmless(name, value)) {
      trtexec_warning(format("--{} has no meaning here, and is ignored", name));
    } else if (is_listed(kRefusedFlags, name)) {
      throw UsageError(format("{} is not supported, and ignoring it would change the results", printable(word)));
    } else {
      refuse_unknown_trtexec_flag(word, name);
    }
  }
  return flags;
}

std::string trtexec_help() {
  TableRows table;
  for (const auto& [name, syntax, help] : kTrtexecFlags) {
    table.push_back({format("  --{}{}{}", name, syntax.empty() ? "" : "=", syntax), std::string(help)});
  }
  return format_table(table) +
         "\nOf trtexec's other flags, one that has no meaning here gets a warning, and one that would change the\n"
         "results is refused.\n";
}

std::vector<std::pair<std::string, std::string>> trtexec_pairs(const Arguments& flags, const std::string& flag) {
  std::vector<std::pair<std::string, std::string>> pairs;
  for (const std::string& text : flags.all(flag)) {
    for (const std::string& item : split_items(text)) {
      const std::size_t colon = item.rfind(':');
      if (colon == std::string::npos) throw UsageError(format("{} takes NAME:VALUE, not '{}'", flag, printable(item)));
      pairs.emplace_back(item.substr(0, colon), item.substr(colon + 1));
    }
  }
  return pairs;
}

void trtexec_warning(const std::string& message) { std::fputs(format("kiln: warning: {}\n", message).c_str(), stderr); }

}  // namespace kiln::cli
