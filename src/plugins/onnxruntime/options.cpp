#include "plugins/onnxruntime/options.hpp"

#include "support/format.hpp"

namespace kiln::ort {
namespace {

LogCallback log_to(const OrtLogger* session_logger) {
  return [logger = Ort::Logger(session_logger)](LogLevel level, std::string_view message) {
    const OrtLoggingLevel severity = level == LogLevel::kWarning ? ORT_LOGGING_LEVEL_WARNING
                                     : level == LogLevel::kInfo  ? ORT_LOGGING_LEVEL_INFO
                                                                 : ORT_LOGGING_LEVEL_VERBOSE;
    logger.LogMessage(severity, "", 0, "Tensorkiln", std::string(message).c_str());
  };
}

}  // namespace

Options read_options(const OrtSessionOptions* session, const OrtLogger* logger, std::optional<int> gpu) {
  OrtKeyValuePairs* pairs = nullptr;
  Ort::ThrowOnError(Ort::GetApi().GetSessionOptionsConfigEntries(session, &pairs));
  auto entries = Ort::KeyValuePairs(pairs).GetKeyValuePairs();

  Options options{.session = Ort::ConstSessionOptions(session).Clone()};
  Config& config = options.config;
  const std::string prefix = format("ep.{}.", lowercase(kProviderName));
  for (const auto& [key, value] : entries) {
    // With `device_id` ONNX Runtime has chosen among our devices.
    if (key.starts_with(prefix) && key != prefix + "device_id") config.set(key.substr(prefix.size()), value);
  }
  if (!config.outputs.empty() || !config.constants.empty()) {
    refuse("`outputs` and `constants` cannot be provider options: a session keeps its model's inputs and outputs");
  }
  if (gpu > 0 && (config.device.empty() || config.device == "auto" || config.device == "cuda")) {
    config.device = format("cuda:{}", *gpu);
  }
  config.log = log_to(logger);

  options.writes_context = entries["ep.context_enable"] == "1";
  options.embeds_engines = entries["ep.context_embed_mode"] != "0";
  options.context_path = entries["ep.context_file_path"];
  return options;
}

bool replaces_initializer(const Options& options, const std::string& name) {
  // No call lists them, but options refuse a second value of one name.
  float number = 0;
  const Ort::MemoryInfo host = Ort::MemoryInfo::CreateCpu(OrtDeviceAllocator, OrtMemTypeDefault);
  const Ort::Value value = Ort::Value::CreateTensor(host, &number, 1, nullptr, 0);
  const Ort::SessionOptions copy = options.session.Clone();
  return !Ort::Status(Ort::GetApi().AddInitializer(copy, name.c_str(), value)).IsOK();
}

}  // namespace kiln::ort
