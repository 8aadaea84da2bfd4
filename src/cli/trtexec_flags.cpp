#include "cli/trtexec_flags.hpp"

#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "cli/settings.hpp"
#include "support/format.hpp"
#include "support/pattern.hpp"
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
    {"fp8", "", "precision fp8; likewise"},
    {"best", "", "As --int8, but fp16 if there are no scales and the results are kept"},
    {"noTF32", "", "precision fp32, in place of tf32"},
    {"stronglyTyped", "", "The model's own precision, whatever other flags say"},
    {"calib", "FILE", "calibration_cache"},
    {"minShapes", "NAME:AxB,...", "The smallest shapes"},
    {"optShapes", "NAME:AxB,...", "The shapes to tune for; alone, the only ones"},
    {"maxShapes", "NAME:AxB,...", "The largest shapes"},
    {"shapes", "NAME:AxB,...", "The shapes to run; alone, the only ones"},
    {"profile", "N", "Starts another set of shapes; the engine takes the range that covers them all"},
    {"useProfile", "N", "The set whose --optShapes are tuned for and run"},
    {"inputIOFormats", "TYPE:chw,...", "Must be the model's own types"},
    {"outputIOFormats", "TYPE:chw,...", "The same"},
    {"memPoolSize", "workspace:N[B|K|M|G]", "max_workspace_bytes, in MiB by default"},
    {"workspace", "N", "The same"},
    {"builderOptimizationLevel", "N", "optimization_level"},
    {"timingCacheFile", "PATH", "timing_cache, which is a folder"},
    {"noBuilderCache", "", "An empty timing_cache"},
    {"useCudaGraph", "", "cuda_graph, which is on by default"},
    {"noCudaGraph", "", "Turn it off"},
    {"layerPrecisions", "NAME:TYPE,...", "layer_precisions"},
    {"layerOutputTypes", "NAME:TYPE,...", "A layer whose output is to be fp32 computes in fp32"},
    {"precisionConstraints", "none|prefer|obey", "obey is strict_types; none drops --layerPrecisions"},
    {"staticPlugins", "LIBRARY", "plugins, which must be Tensorkiln's"},
    {"loadInputs", "NAME:FILE,...", "Raw elements, or .npy files, in place of random inputs"},
    {"dumpOutput", "", "Print the outputs"},
    {"exportOutput", "FILE", "Write the outputs as JSON"},
    {"dumpRawBindingsToFile", "", "Write each input and output to NAME.input|output.SIZES.TYPE.raw"},
    {"dumpProfile", "", "Print each layer's time"},
    {"exportProfile", "FILE", "Write each layer's time as JSON"},
    {"dumpLayerInfo", "", "Print the layers"},
    {"exportLayerInfo", "FILE", "Write the layers as JSON"},
    {"exportTimes", "FILE", "Write each run's time as JSON"},
    {"warmUp", "MS", "Run this long before measuring (default: 200)"},
    {"duration", "SECONDS", "Measure for at least this long (default: 3); -1 runs until it is stopped"},
    {"iterations", "N", "Measure at least this many runs (default: 10)"},
    {"infStreams", "N", "How many runs are in flight at once"},
    {"skipInference", "", "Only build"},
    {"refit", "", "Needs nothing: every engine can be refitted"},
    {"refitFromOnnx", "", "Put the weights of --onnx, or of =FILE, into the engine of --loadEngine"},
    {"dumpRefit", "", "Print the weights that a refit takes"},
    {"timeRefit", "", "Time a refit of every weight, on a copy of the engine"},
    {"timeDeserialize", "", "Time a load from memory, in place of the runs"},
    {"getPlanVersionOnly", "", "Only say whether this release opens the engine"},
    {"device", "N", "cuda:N; or one of our devices, such as cpu"},
    {"verbose", "", "Print every message"},
    {"json", "", "Print the results as JSON"},
};

constexpr std::pair<std::string_view, std::string_view> kSynonyms[] = {{"streams", "infStreams"},
                                                                       {"buildOnly", "skipInference"},
                                                                       {"plugins", "staticPlugins"},
                                                                       {"dynamicPlugins", "staticPlugins"}};

/// These steer TensorRT's own search, packaging or way of measuring.
constexpr std::string_view kIdleFlags =
    " allocationStrategy allowGPUFallback allowWeightStreaming asyncFileReader avgRuns avgTiming calibProfile "
    "consistency decomposableAttentions directIO distributiveIndependence dumpKernelText dumpOptimizationProfile "
    "errorOnTimingCacheMiss excludeLeanRuntime explicitBatch explicitPrecision exposeDMA hardwareCompatibilityLevel "
    "heuristic idleTime ignoreParsedPluginLibs l2LimitForTiling layerDeviceTypes leanDLLPath markDebug "
    "markUnfusedTensorsAsDebugTensors maxAuxStreams maxShapesCalib maxTactics minShapesCalib minTiming "
    "monitorMemory nativeInstanceNorm ni noCompilationCache noDataTransfers nvtxMode optShapesCalib percentile "
    "persistentCacheRatio pi pluginInstanceNorm preview profilingVerbosity remoteAutoTuningConfig restricted "
    "runtimePlatform safe separateProfileRun setPluginsToSerialize sleepTime stripAllWeights stripWeights "
    "tacticSources tempdir tempfileControls threads tilingOptimizationLevel uint8AsymmetricQuantizationDLA "
    "useManagedMemory useRuntime useSpinWait vc versionCompatible weightStreamingBudget weightless "
    "adjustForDLA continue cpuOnly enablePluginOverride includeDataTransfers noSpinWait reportCapabilityDLA "
    "saveAllEngines setBuildRoute tuneBuildRouteFile tuneBuildRoutes tuningCacheFile tuningSearch tuningTimeOut ";
/// These compare results with expected ones.
constexpr std::string_view kCheckingFlags = " accuracyAlgorithm accuracyThreshold atol loadRefOutputs refPair rtol ";
constexpr std::string_view kRefusedFlags =
    " batch buildDLAStandalone deploy dryRun helpBuildRoute int4 maxBatch model output safetyPlugins "
    "saveAllDebugTensors "
    "saveDebugTensors sparsity uff uffInput useDLACore ";

bool is_listed(std::string_view list, const std::string& name) {
  return list.find(" " + name + " ") != std::string_view::npos;
}

/// Whether a flag that we refuse asks, on this command line, for nothing that shows in the results.
bool is_harmless(const std::string& name, const std::string& value, const std::vector<std::string>& words) {
  if (name == "sparsity") return lowercase(value) == "disable" || lowercase(value) == "enable";
  if (name == "useDLACore") return value == "-1";
  return name == "int4" && std::ranges::count(words, "--stronglyTyped") > 0;
}

/// One engine serves every profile: each one's optShapes widen its range, and those of the one in use are tuned for.
void merge_profiles(Arguments& flags, const std::multimap<std::string, std::string>& opt_shapes_by_profile) {
  if (!flags.has("--profile")) return;
  const std::string used = flags.text("--useProfile", "0");
  if (std::ranges::count(flags.all("--profile"), used) == 0) {
    throw UsageError(format("there is no --profile={} to use", printable(used)));
  }
  flags.values.erase("--optShapes");
  for (const auto& [profile, shapes] : opt_shapes_by_profile) {
    flags.values["--minShapes"].push_back(shapes);
    flags.values["--maxShapes"].push_back(shapes);
    if (profile == used) flags.values["--optShapes"].push_back(shapes);
  }
}

/// The inputs that a pattern stands for: those that it matches, and that no pair names in full.
std::vector<std::string> names_matching(const std::string& pattern, std::vector<std::string> inputs,
                                        const std::vector<std::pair<std::string, std::string>>& pairs) {
  if (pattern.find('*') == std::string::npos) return {pattern};
  const std::string all = join(inputs);
  std::erase_if(inputs, [&](const std::string& name) { return !matches_pattern(pattern, name); });
  if (inputs.empty()) refuse("'{}' matches no input; there are: {}", printable(pattern), printable(all));
  for (const auto& [named, value] : pairs) std::erase(inputs, named);
  return inputs;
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
  std::multimap<std::string, std::string> opt_shapes_by_profile;
  for (const std::string& word : words) {
    const std::size_t equals = word.find('=');
    std::string name = word.starts_with("--") ? word.substr(0, equals).substr(2) : "";
    std::string value = equals == std::string::npos ? "" : word.substr(equals + 1);
    // No shell expands this one, so trtexec does.
    const char* home = std::getenv("HOME");
    if (name == "onnx" && value.starts_with("~/") && home) value.replace(0, 1, home);
    for (const auto& [synonym, ours] : kSynonyms) name = name == synonym ? ours : name;
    if (const auto* flag = std::ranges::find(kTrtexecFlags, name, &TrtexecFlag::name);
        flag != std::end(kTrtexecFlags)) {
      if (!flag->syntax.empty() && value.empty()) throw UsageError(format("write --{}={}", name, flag->syntax));
      flags.values["--" + name].push_back(value.empty() ? "true" : value);
      if (name == "optShapes")
        opt_shapes_by_profile.emplace(flags.has("--profile") ? flags.all("--profile").back() : "0", value);
    } else if (is_listed(kIdleFlags, name) || is_harmless(name, value, words)) {
      trtexec_warning(format("--{} has no meaning here, and is ignored", name));
    } else if (is_listed(kCheckingFlags, name)) {
      throw UsageError(format("--{} is not supported; `kiln check` compares an engine's results", name));
    } else if (is_listed(kRefusedFlags, name)) {
      throw UsageError(format("{} is not supported, and ignoring it would change the results", printable(word)));
    } else {
      refuse_unknown_trtexec_flag(word, name);
    }
  }
  merge_profiles(flags, opt_shapes_by_profile);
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

Arguments with_input_names(Arguments flags, const std::function<std::vector<std::string>()>& input_names) {
  std::optional<std::vector<std::string>> names;
  for (const std::string flag : {"--minShapes", "--optShapes", "--maxShapes", "--shapes", "--loadInputs"}) {
    const auto has_wildcard = [](const std::string& text) { return text.find('*') != std::string::npos; };
    if (std::ranges::none_of(flags.all(flag), has_wildcard)) continue;
    if (!names) names = input_names();
    const auto pairs = trtexec_pairs(flags, flag);
    std::vector<std::string>& items = flags.values[flag] = {};
    for (const auto& [pattern, value] : pairs) {
      for (const std::string& name : names_matching(pattern, *names, pairs))
        items.push_back(format("'{}':{}", name, value));
    }
  }
  return flags;
}

void trtexec_warning(const std::string& message) { std::fputs(format("kiln: warning: {}\n", message).c_str(), stderr); }

}  // namespace kiln::cli
