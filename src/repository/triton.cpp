#include "repository/triton.hpp"

#include <algorithm>

#include "support/format.hpp"
#include "support/json.hpp"

namespace kiln {
namespace {

/// Triton needs a limit even where the engine has none.
constexpr std::int64_t kDefaultServedBatch = 64;

std::string pbtxt_string(std::string_view text) {
  std::string quoted = "\"";
  for (const char c : text) {
    const auto byte = static_cast<unsigned char>(c);
    quoted += byte < ' ' || byte > '~' || c == '"' || c == '\\' ? format("\\{:03o}", byte) : std::string(1, c);
  }
  return quoted + "\"";
}

std::string triton_type(const TensorSpec& spec) {
  std::string name(to_string(spec.dtype));
  if (size_of(spec.dtype) == 1 && spec.dtype != DType::kInt8 && spec.dtype != DType::kUInt8 && name != "bool")
    name = {};
  if (name.empty() || spec.dtype == DType::kBFloat16) {
    refuse("'{}' is {}, which Triton's Python backend cannot pass", printable(spec.name), to_string(spec.dtype));
  }
  if (name.starts_with("float")) name.replace(0, 5, "fp");
  for (char& c : name) c = c >= 'a' ? static_cast<char>(c - 'a' + 'A') : c;
  return "TYPE_" + name;
}

/// The most rows that requests may be joined to; 0 unless axis 0 of every input and output, and no other, is the batch.
std::int64_t served_batch(const Engine& engine) {
  std::vector<std::string> batch_names;
  std::int64_t most = -1;
  const bool single = engine.config().max_batch_size == 1;
  const auto is_batched = [&](const TensorSpec& spec) {
    return !spec.shape.empty() && (spec.shape[0] < 0 || (single && spec.shape[0] == 1));
  };
  for (const TensorSpec& input : engine.inputs()) {
    if (!is_batched(input) || input.min[0] > 1) return 0;
    batch_names.push_back(input.dim_names[0]);
    if (input.max[0] > 0) most = most < 0 ? input.max[0] : std::min(most, input.max[0]);
  }
  for (const TensorSpec& output : engine.outputs()) {
    if (!is_batched(output)) return 0;
    // Inputs whose batch axes have different names meet in a broadcast.
    const std::string& name = output.dim_names[0];
    if (!name.starts_with("broadcast(") && std::count(batch_names.begin(), batch_names.end(), name) == 0) return 0;
  }
  const auto repeats_batch = [&](const TensorSpec& spec) {
    const auto later = std::span(spec.dim_names).subspan(1);
    return spec.shape[0] < 0 && std::ranges::find_first_of(later, batch_names) != later.end();
  };
  if (batch_names.empty() || std::ranges::any_of(engine.inputs(), repeats_batch) ||
      std::ranges::any_of(engine.outputs(), repeats_batch)) {
    return 0;
  }
  return most > 0 ? std::min<std::int64_t>(most, INT32_MAX) : kDefaultServedBatch;
}

/// Triton has no scalars, so a tensor with no other axes gets one of size 1.
Ints served_dims(const TensorSpec& spec, bool batched) {
  const Ints dims(spec.shape.begin() + (batched ? 1 : 0), spec.shape.end());
  return dims.empty() ? Ints{1} : dims;
}

std::string parameter_entry(const std::string& key, const std::string& value) {
  return format("parameters {{\n  key: {}\n  value {{ string_value: {} }}\n}}\n", pbtxt_string(key),
                pbtxt_string(value));
}

/// The tensors under the names that clients use.
std::vector<TensorSpec> as_served(std::vector<TensorSpec> specs, const std::vector<std::string>& aliases,
                                  std::string_view kind) {
  if (!aliases.empty() && aliases.size() != specs.size()) {
    refuse("'{0}_signatures' has {1} entries, but the model has {2} {0}s", kind, aliases.size(), specs.size());
  }
  for (std::size_t i = 0; i < aliases.size(); ++i) {
    if (!aliases[i].empty()) specs[i].name = aliases[i];
  }
  for (const TensorSpec& spec : specs) {
    if (std::ranges::count(specs, spec.name, &TensorSpec::name) > 1) {
      refuse("'{0}_signatures' gives two {0}s the name '{1}'", kind, printable(spec.name));
    }
  }
  return specs;
}

std::string tensor_entry(const char* kind, const TensorSpec& spec, bool batched, const std::string& more = {}) {
  return format("{} {{\n  name: {}\n  data_type: {}\n{}  dims: {}\n}}\n", kind, pbtxt_string(spec.name),
                triton_type(spec), more, to_string(served_dims(spec, batched)));
}

}  // namespace

std::string triton_config(const Engine& engine, const Destination& destination, const Reporter& reporter) {
  std::string parameters;
  const std::vector<TensorSpec> inputs = as_served(engine.inputs(), destination.input_signatures, "input");
  const std::vector<TensorSpec> outputs = as_served(engine.outputs(), destination.output_signatures, "output");
  const std::vector<std::string>& labels = destination.input_formats;
  if (!labels.empty() && labels.size() != inputs.size()) {
    refuse("'input_formats' has {} entries, but the model has {} inputs", labels.size(), inputs.size());
  }
  const std::int64_t batch = served_batch(engine);
  const std::string problem = batch == 0
                                  ? "not every input and output has a batch that may be 1 on its first axis alone"
                              : batch > 1 ? engine.batching_problem()
                                          : "";
  if (!problem.empty()) reporter.warn(format("requests will not be batched: {}", problem));
  std::string text =
      format("name: {}\nbackend: \"python\"\nmax_batch_size: {}\n", pbtxt_string(destination.model_name), batch);
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const std::string label = labels.empty() ? inputs[i].format : labels[i];
    std::string layout = label.empty() ? "NONE" : label == "channels_first" || label == "nchw" ? "NCHW" : "NHWC";
    if (!label.empty() && served_dims(inputs[i], batch > 0).size() != 3) {
      layout = "NONE";
      if (!labels.empty()) {
        reporter.warn(format("Triton takes a format only for an image of three axes, so that of '{}' is a parameter",
                             printable(inputs[i].name)));
        parameters += parameter_entry("format of " + inputs[i].name, label);
      }
    }
    text += tensor_entry("input", inputs[i], batch > 0, format("  format: FORMAT_{}\n", layout));
  }
  for (const TensorSpec& output : outputs) text += tensor_entry("output", output, batch > 0);
  if (problem.empty()) text += "dynamic_batching {}\n";
  const bool on_gpu = engine.device().starts_with("cuda");
  // Otherwise Triton brings every input to the host first.
  if (on_gpu) parameters += parameter_entry("FORCE_CPU_ONLY_INPUT_TENSORS", "no");
  return text + format("instance_group {{\n  kind: KIND_{}\n}}\n", on_gpu ? "GPU" : "CPU") + parameters;
}

std::string triton_names(const Engine& engine, const Destination& destination) {
  Json names;
  const auto add = [&](const char* kind, const std::vector<TensorSpec>& specs,
                       const std::vector<std::string>& aliases) {
    const std::vector<TensorSpec> served = as_served(specs, aliases, kind);
    for (std::size_t i = 0; i < specs.size(); ++i) {
      if (served[i].name != specs[i].name) names[kind][specs[i].name] = served[i].name;
    }
  };
  add("input", engine.inputs(), destination.input_signatures);
  add("output", engine.outputs(), destination.output_signatures);
  return names.empty() ? "" : names.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

std::string_view triton_model_script() {
  return
#include "triton_model.inc"
      ;
}

}  // namespace kiln
