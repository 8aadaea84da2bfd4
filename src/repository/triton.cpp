#include "repository/triton.hpp"

#include <algorithm>

#include "support/format.hpp"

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

std::string tensor_entry(const char* kind, const TensorSpec& spec, bool batched, const std::string& more = {}) {
  return format("{} {{\n  name: {}\n  data_type: {}\n{}  dims: {}\n}}\n", kind, pbtxt_string(spec.name),
                triton_type(spec), more, to_string(served_dims(spec, batched)));
}

}  // namespace

std::string triton_config(const Engine& engine, const Destination& destination, const Reporter& reporter) {
  const std::vector<TensorSpec>& inputs = engine.inputs();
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
  std::string parameters;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const std::string label = labels.empty() ? inputs[i].format : labels[i];
    std::string layout = label.empty() ? "NONE" : label == "channels_first" || label == "nchw" ? "NCHW" : "NHWC";
    if (!label.empty() && served_dims(inputs[i], batch > 0).size() != 3) {
      layout = "NONE";
      if (!labels.empty()) {
        reporter.warn(format("Triton takes a format only for an image of three axes, so that of '{}' is a parameter",
                             printable(inputs[i].name)));
        parameters += format("parameters {{\n  key: {}\n  value {{ string_value: {} }}\n}}\n",
                             pbtxt_string("format of " + inputs[i].name), pbtxt_string(label));
      }
    }
    text += tensor_entry("input", inputs[i], batch > 0, format("  format: FORMAT_{}\n", layout));
  }
  for (const TensorSpec& output : engine.outputs()) text += tensor_entry("output", output, batch > 0);
  if (problem.empty()) text += "dynamic_batching {}\n";
  return text +
         format("instance_group {{\n  kind: KIND_{}\n}}\n", engine.device().starts_with("cuda") ? "GPU" : "CPU") +
         parameters;
}

std::string_view triton_model_script() {
  return R"py("""Serves the Tensorkiln engine beside this file through Triton's Python backend."""

import json
from pathlib import Path

import numpy as np
import tensorkiln
import triton_python_backend_utils as triton


class TritonPythonModel:
    def initialize(self, arguments):
        on_gpu = arguments["model_instance_kind"] == "GPU"
        device = f"cuda:{arguments['model_instance_device_id']}" if on_gpu else "cpu"
        self.engine = tensorkiln.load(Path(__file__).with_name("model.kiln"), device=device)
        self.inputs = self.engine.inputs
        self.batched = json.loads(arguments["model_config"]).get("max_batch_size", 0) > 0
        # Versions share one config, which may also have been edited, so the engine has the last word.
        self.joins = self.batched and not self.engine.batching_problem
        try:
            for bound in ("min", "opt"):
                shapes = [[size or 1 for size in getattr(spec, bound)] for spec in self.inputs]
                self.engine.run({s.name: np.zeros(shape, s.dtype) for s, shape in zip(self.inputs, shapes)})
        except ValueError as error:
            triton.Logger.log_warn(f"The model takes no zeros of its smallest or usual shape, so it starts cold: {error}")

    def execute(self, requests):
        if self.joins and len(requests) > 1:
            try:
                return self.answer(requests)
            except (tensorkiln.Error, ValueError):
                pass  # One bad request must not fail the others, so each is tried alone.
        return [self.answer_alone(request) for request in requests]

    def answer_alone(self, request):
        try:
            return self.answer([request])[0]
        except (tensorkiln.Error, ValueError) as error:
            return triton.InferenceResponse(error=triton.TritonError(str(error)))

    def answer(self, requests):
        feeds, rows = {}, []
        for spec in self.inputs:
            arrays = [triton.get_input_tensor_by_name(request, spec.name).as_numpy() for request in requests]
            rows = [len(array) for array in arrays]
            joined = np.concatenate(arrays) if len(arrays) > 1 else arrays[0]
            # Triton has no scalars: a tensor with no axis but the batch has one more, of size 1.
            feeds[spec.name] = joined.reshape(joined.shape[: len(spec.shape)])
        responses = [[] for _ in requests]
        for name, result in self.engine.run(feeds).items():
            result = result[..., None] if result.ndim == self.batched else result
            parts = np.split(result, np.cumsum(rows[:-1])) if len(requests) > 1 else [result]
            for response, part in zip(responses, parts):
                response.append(triton.Tensor(name, part))
        return [triton.InferenceResponse(tensors) for tensors in responses]
)py";
}

}  // namespace kiln
