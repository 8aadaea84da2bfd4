#include "cli/trtexec_extras.hpp"

#include <algorithm>
#include <chrono>

#include "cli/shape_text.hpp"
#include "cli/timing.hpp"
#include "support/files.hpp"
#include "support/format.hpp"

namespace kiln::cli {
namespace {

std::string trtexec_type(DType dtype) {
  if (dtype == DType::kBFloat16) return "bf16";
  const std::string name(to_string(dtype));
  return name.starts_with("float") ? "fp" + name.substr(5) : name;
}

void check_formats(const Arguments& flags, const std::string& flag, const std::vector<TensorSpec>& specs) {
  if (!flags.has(flag)) return;
  const std::vector<std::string> formats = split_items(flags.text(flag));
  if (formats.size() != 1 && formats.size() != specs.size()) {
    throw UsageError(format("{} has {} entries for {} tensors", flag, formats.size(), specs.size()));
  }
  for (std::size_t i = 0; i < specs.size(); ++i) {
    const std::string &wanted = formats[i % formats.size()], own = trtexec_type(specs[i].dtype) + ":chw";
    // trtexec's default, which leaves integers as they are.
    if (wanted == own || (wanted == "fp32:chw" && !is_float(specs[i].dtype))) continue;
    throw UsageError(format("{}: '{}' is {} here, and ignoring {} would change the results", flag,
                            printable(specs[i].name), own, printable(wanted)));
  }
}

/// The median of a few calls.
double milliseconds_of(const std::function<void()>& work) {
  std::vector<double> times;
  for (int i = 0; i < 5; ++i) {
    const auto start = std::chrono::steady_clock::now();
    work();
    times.push_back(std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count());
  }
  return percentile(times, 50);
}

void write_raw(std::string name, std::string_view role, const Tensor& tensor) {
  std::ranges::replace_if(name, [](unsigned char c) { return !std::isalnum(c) && c != '-' && c != '.'; }, '_');
  std::vector<std::string> parts{name, std::string(role)};
  for (const std::int64_t size : tensor.shape()) parts.push_back(std::to_string(size));
  write_file(format("{}.{}.raw", join(parts, "."), trtexec_type(tensor.dtype())), {tensor.as<char>(), tensor.bytes()});
}

}  // namespace

void check_io_formats(const Engine& engine, const Arguments& flags) {
  check_formats(flags, "--inputIOFormats", engine.inputs());
  check_formats(flags, "--outputIOFormats", engine.outputs());
}

void add_engine_reports(const Engine& engine, const Arguments& flags, Result& result) {
  for (const TensorSpec& weight : flags.on("--dumpRefit") ? engine.weights() : std::vector<TensorSpec>()) {
    result.text += format("Refittable: {} {}\n", printable(weight.name), to_string(weight.shape));
    result.json["refittable"].push_back(weight.name);
  }
  if (!flags.on("--timeDeserialize") && !flags.on("--timeRefit")) return;
  const std::vector<std::byte> image = engine.serialize();
  const Config quiet{
      .device = engine.device(), .plugins = flags.all("--staticPlugins"), .log = [](LogLevel, std::string_view) {}};
  const auto report = [&](const char* key, std::string_view what, const std::function<void()>& work) {
    const double time = result.json[key] = milliseconds_of(work);
    result.text += format("{} takes {:.3f} ms\n", what, time);
  };
  if (flags.on("--timeDeserialize")) report("deserialize_ms", "Deserializing the engine", [&] { load(image, quiet); });
  if (!flags.on("--timeRefit")) return;
  std::map<std::string, Tensor> weights;
  for (const TensorSpec& spec : engine.weights())
    weights[spec.name] = Tensor::from_doubles(spec.dtype, spec.shape, {0.5});
  Engine copy = load(image, quiet);
  if (weights.empty()) {
    result.text += "The engine has no weights to refit\n";
  } else {
    report("refit_ms", "Refitting the engine", [&] { copy.refit(weights); });
  }
}

void write_raw_bindings(const Feeds& inputs, const Outputs& outputs) {
  for (const auto& [name, tensor] : inputs) write_raw(name, "input", tensor);
  for (std::size_t i = 0; i < outputs.size(); ++i) write_raw(outputs.names[i], "output", outputs[i]);
}

}  // namespace kiln::cli
