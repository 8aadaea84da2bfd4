#include "cli/description.hpp"

#include "support/format.hpp"

namespace kiln::cli {
namespace {

Json specs_json(const std::vector<TensorSpec>& specs) {
  const auto bounds = [](const Ints& sizes) {
    Json json = Json::array();
    for (const std::int64_t size : sizes) json.push_back(size < 0 ? Json() : Json(size));
    return json;
  };
  Json rows = Json::array();
  for (const TensorSpec& spec : specs) {
    Json shape = spec.shape;
    for (std::size_t axis = 0; axis < spec.shape.size(); ++axis) {
      if (spec.shape[axis] < 0) shape[axis] = spec.dim_names[axis];
    }
    rows.push_back({{"name", spec.name},
                    {"dtype", to_string(spec.dtype)},
                    {"shape", shape},
                    {"format", spec.format.empty() ? Json() : Json(spec.format)},
                    {"min", bounds(spec.min)},
                    {"opt", bounds(spec.opt)},
                    {"max", bounds(spec.max)}});
  }
  return rows;
}

Json precision_json(const PrecisionReport& report) {
  if (report.method.empty() && report.errors.empty()) return {};
  Json layers = Json::array();
  for (const PrecisionReport::LayerEffect& layer : report.layers) {
    layers.push_back({{"name", layer.name}, {"precision", layer.precision}, {"error", layer.error}});
  }
  return {{"method", report.method},     {"metric", report.metric}, {"samples", report.samples},
          {"held_out", report.held_out}, {"errors", report.errors}, {"layers", layers}};
}

}  // namespace

Json layer_json(const Layer& layer) {
  return {{"name", layer.name},           {"op", layer.op},         {"device", layer.device},
          {"precision", layer.precision}, {"kernel", layer.kernel}, {"source_nodes", layer.source_nodes}};
}

Json engine_json(const Engine& engine) {
  Json layers = Json::array(), segments = Json::array();
  for (const Layer& layer : engine.layers()) layers.push_back(layer_json(layer));
  for (const Segment& segment : engine.segments()) {
    segments.push_back({{"device", segment.device},
                        {"first_layer", segment.first_layer},
                        {"layer_count", segment.layer_count},
                        {"reason", segment.reason}});
  }
  const MemoryUse memory = engine.memory_use();
  return {
      {"device", engine.device()},
      {"replanned", engine.replanned()},
      {"max_batch_size", engine.max_batch_size() ? Json(*engine.max_batch_size()) : Json()},
      {"inputs", specs_json(engine.inputs())},
      {"outputs", specs_json(engine.outputs())},
      {"metadata", engine.metadata()},
      {"memory", {{"weights", memory.weights}, {"activations", memory.activations}, {"workspace", memory.workspace}}},
      {"config", Json::parse(engine.config().to_json())},
      {"precision_report", precision_json(engine.precision_report())},
      {"segments", segments},
      {"layers", layers}};
}

std::string measured_errors_text(const Engine& engine) {
  const PrecisionReport report = engine.precision_report();
  std::string text;
  for (const auto& [name, error] : report.errors) {
    text +=
        format("The build measured {} error {:.3g} against FP32 in '{}', on {} {} samples\n", printable(report.metric),
               error, printable(name), report.samples, report.held_out ? "held-out" : "calibration");
  }
  return text;
}

Result published_result(const Published& published) {
  return {format("Published {} and {}\n", printable(published.folder), printable(published.archive)),
          {{"version", published.version}, {"folder", published.folder}, {"archive", published.archive}}};
}

}  // namespace kiln::cli
