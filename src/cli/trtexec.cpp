#include <algorithm>
#include <numeric>

#include "cli/bench.hpp"
#include "cli/command.hpp"
#include "cli/console.hpp"
#include "cli/description.hpp"
#include "cli/settings.hpp"
#include "cli/trtexec_extras.hpp"
#include "cli/trtexec_flags.hpp"
#include "cli/trtexec_settings.hpp"
#include "kiln/info.hpp"
#include "kiln/survey.hpp"
#include "support/files.hpp"
#include "support/format.hpp"

namespace kiln::cli {
namespace {

constexpr const char* kTrtexecSummary = "Build and time a model from a trtexec command line";
constexpr const char* kTrtexecExample =
    "kiln trtexec --onnx=resnet50.onnx --fp16 --shapes=x:8x3x224x224 --saveEngine=resnet50.kiln";

Feeds trtexec_feeds(const Engine& engine, const Arguments& flags) {
  Arguments ours;
  if (flags.has("--shapes")) ours.values["--shapes"] = flags.all("--shapes");
  std::vector<std::pair<std::string, std::string>> raw_files;
  for (const auto& [name, path] : trtexec_pairs(flags, "--loadInputs")) {
    if (data_format(path) == DataFormat::kNpy) {
      ours.values["--input"].push_back(format("{}={}", name, path));
    } else {
      raw_files.emplace_back(name, path);
    }
  }
  Feeds feeds = read_or_generate_feeds(engine, ours);
  for (const auto& [name, path] : raw_files) {
    const auto feed = feeds.find(feeds.contains(name) ? name : name + ":0");
    if (feed == feeds.end()) refuse("there is no input '{}'; the engine takes {}", printable(name), describe(feeds));
    const Bytes file = Bytes::read(path);
    Tensor& tensor = feed->second;
    if (file.size() != tensor.bytes()) {
      refuse("'{}' has {} bytes, but input '{}' is {} {}, which takes {}; --shapes sets its shape", printable(path),
             file.size(), printable(name), to_string(tensor.dtype()), to_string(tensor.shape()), tensor.bytes());
    }
    tensor = file.as_tensor(tensor.dtype(), tensor.shape());
  }
  return feeds;
}

/// Where 8 bits have no scales trtexec makes some up. That serves for timing, but such an engine's answers are wrong.
Engine build_like_trtexec(const Arguments& flags, Config config) {
  const std::string model = flags.text("--onnx");
  try {
    return build(model, config);
  } catch (const ValueError& error) {
    const bool lacks_scales = (config.precision == Precision::kInt8 || config.precision == Precision::kFp8) &&
                              config.calibration_cache.empty() &&
                              std::string_view(error.what()).find("calibration_cache") != std::string_view::npos;
    if (!lacks_scales) throw;
  }
  const std::string lack = format("the model has no {} scales", config.precision == Precision::kFp8 ? "FP8" : "INT8");
  if (flags.has("--saveEngine") || flags.has("--exportOutput") || flags.on("--dumpOutput") ||
      flags.on("--dumpRawBindingsToFile")) {
    if (!flags.on("--best")) {
      refuse(
          "{}, and made-up ones give wrong answers. Give a cache with --calib, or use `kiln "
          "build --precision {} --calibration DATA`; to measure speed alone, keep neither the engine nor its "
          "outputs",
          lack, to_string(*config.precision));
    }
    trtexec_warning(lack + " and there is no --calib, so --best builds FP16");
    config.precision = Precision::kFp16;
    return build(model, config);
  }
  trtexec_warning(lack + " and there is no --calib: they come from one run, to measure speed alone");
  config.calibration.path = "live";
  Engine engine = build(model, config);
  engine.run(views_of(trtexec_feeds(engine, flags)));
  engine.finish_calibration();
  return engine;
}

Json trtexec_outputs(const Outputs& outputs) {
  Json list = Json::array();
  for (std::size_t index = 0; index < outputs.size(); ++index) {
    const Tensor& tensor = outputs[index];
    std::vector<std::string> sizes;
    for (const std::int64_t size : tensor.shape()) sizes.push_back(std::to_string(size));
    list.push_back({{"name", outputs.names[index]},
                    {"dimensions", join(sizes, "x")},
                    {"values", is_float(tensor.dtype()) ? Json(tensor.to_doubles()) : Json(tensor.to_ints())}});
  }
  return list;
}

Json trtexec_profile(const std::vector<Layer>& layers, const std::vector<double>& times) {
  const double total = std::reduce(times.begin(), times.end());
  Json list = Json::array();
  list.push_back({{"count", 1}});  // Each time is one figure, the median of many runs.
  for (std::size_t index = 0; index < layers.size(); ++index) {
    list.push_back({{"name", layers[index].name},
                    {"timeMs", times[index]},
                    {"averageMs", times[index]},
                    {"medianMs", times[index]},
                    {"percentage", total > 0 ? 100 * times[index] / total : 0}});
  }
  return list;
}

bool runs_for_ever(const Arguments& flags) { return flags.text("--duration") == "-1"; }

Result infer_like_trtexec(const Engine& engine, const Arguments& flags, const TimingPlan& plan) {
  const Feeds feeds = trtexec_feeds(engine, flags);
  while (runs_for_ever(flags)) time_on_device(engine, feeds, plan);
  const Timings timings = time_on_device(engine, feeds, plan);
  if (flags.on("--dumpRawBindingsToFile")) write_raw_bindings(feeds, engine.run(views_of(feeds)));
  Result result = bench_report(engine, feeds, plan, timings);
  if (flags.has("--exportTimes")) {
    Json runs = Json::array();
    for (const double time : timings.milliseconds) runs.push_back({{"computeMs", time}, {"latencyMs", time}});
    write_file(flags.text("--exportTimes"), to_text(runs));
  }
  if (flags.on("--dumpProfile") || flags.has("--exportProfile")) {
    const std::vector<double> times = time_layers(engine, feeds);
    if (flags.on("--dumpProfile")) add_profile(engine.layers(), times, result);
    if (flags.has("--exportProfile"))
      write_file(flags.text("--exportProfile"), to_text(trtexec_profile(engine.layers(), times)));
  }
  if (flags.on("--dumpOutput") || flags.has("--exportOutput")) {
    const Json outputs = trtexec_outputs(engine.run(views_of(feeds)));
    if (flags.has("--exportOutput")) write_file(flags.text("--exportOutput"), to_text(outputs, -1));
    if (flags.on("--dumpOutput")) result.text += to_text(result.json["outputs"] = outputs, -1) + "\n";
  }
  return result;
}

/// Also spells out the wildcards in `flags`, since those need the inputs' names.
Engine open_like_trtexec(Arguments& flags) {
  const ProgressScope progress;
  if (!flags.has("--loadEngine")) {
    flags = with_input_names(flags, [&] {
      const ModelSurvey found = survey(flags.text("--onnx"), {.plugins = flags.all("--staticPlugins")});
      if (found.inputs.empty() && !found.problem.empty()) refuse("{}", found.problem);
      return found.inputs;
    });
    return build_like_trtexec(flags, trtexec_config(flags));
  }
  Engine engine = load(flags.text("--loadEngine"), trtexec_config(flags));
  std::vector<std::string> names;
  for (const TensorSpec& spec : engine.inputs()) names.push_back(spec.name);
  flags = with_input_names(flags, [&] { return names; });
  if (flags.has("--refitFromOnnx")) {
    const std::string own = flags.text("--refitFromOnnx"), file = own == "true" ? flags.text("--onnx") : own;
    if (file.empty()) throw UsageError("write --refitFromOnnx=FILE");
    engine.refit(file);
  } else if (flags.has("--onnx")) {
    trtexec_warning("--onnx is ignored with --loadEngine, unless --refitFromOnnx is given");
  }
  return engine;
}

Result run_trtexec(const std::vector<std::string>& words) {
  if (std::ranges::count(words, "--help") + std::ranges::count(words, "-h") > 0) {
    return {format("{}.\nUsage: kiln trtexec FLAGS...\n\n{}\nExample:\n  {}\n", kTrtexecSummary, trtexec_help(),
                   kTrtexecExample)};
  }
  Arguments flags = parse_trtexec(words);
  if (!flags.has("--onnx") && !flags.has("--loadEngine")) {
    throw UsageError("give one of --onnx=FILE and --loadEngine=FILE");
  }
  const TimingPlan plan{flags.number("--warmUp", 200), runs_for_ever(flags) ? 1 : flags.number("--duration", 3),
                        flags.text("--iterations") == "0" ? 1 : flags.count("--iterations", 10),
                        flags.count("--infStreams", 1, kMaxStreams)};
  // They are opened only after the engine is saved.
  for (const auto& input : trtexec_pairs(flags, "--loadInputs")) JobFiles::note_read(input.second);
  for (const std::string flag :
       {"--saveEngine", "--exportLayerInfo", "--exportOutput", "--exportTimes", "--exportProfile"}) {
    if (!flags.has(flag)) continue;
    check_writable(flags.text(flag));
    if (flags.on("--skipInference") && flag != "--saveEngine" && flag != "--exportLayerInfo") {
      trtexec_warning(format("{} is ignored with --skipInference", flag));
    }
  }

  const Engine engine = open_like_trtexec(flags);
  if (flags.on("--getPlanVersionOnly"))
    return {format("Tensorkiln {} opens this engine\n", version()), {{"version", version()}}};
  check_io_formats(engine, flags);
  if (flags.has("--saveEngine")) engine.save(flags.text("--saveEngine"));
  if (flags.has("--exportLayerInfo")) write_file(flags.text("--exportLayerInfo"), to_text(engine_json(engine)));
  Result result = flags.on("--skipInference") || flags.on("--timeDeserialize")
                      ? Result{format("The engine has {} layers on {}\n", engine.layers().size(), engine.device()),
                               engine_json(engine)}
                      : infer_like_trtexec(engine, flags, plan);
  add_engine_reports(engine, flags, result);
  if (flags.on("--dumpLayerInfo")) result.text = engine.summary() + "\n" + result.text;
  return result;
}

}  // namespace

Command trtexec_command() {
  return {"trtexec", kTrtexecSummary, kTrtexecExample, Settings::kNone, {}, {}, run_trtexec};
}

}  // namespace kiln::cli
