#include <algorithm>
#include <utility>

#include "config/spellings.hpp"
#include "repository/publish.hpp"
#include "support/files.hpp"
#include "support/format.hpp"

namespace kiln {
namespace {

std::vector<std::string> take_names(Entries& entries, const std::vector<std::string_view>& keys) {
  const auto entry = take_entry(entries, keys);
  std::vector<std::string> names = entry ? entry->as_words() : std::vector<std::string>();
  if (std::count(names.begin(), names.end(), "") > 0) refuse("'{}' holds an empty name", entry->spelled);
  return names;
}

BuildRequest request_of(Entries entries) {
  const auto text = [&](const std::vector<std::string_view>& keys) {
    const Entry entry = take_entry(entries, keys).value_or(Entry());
    if (entry.is_json) refuse("'{}' must be a string, not {}", entry.spelled, printable(entry.text));
    if (entry.text.find('\0') != std::string::npos) refuse("'{}' holds a NUL character", entry.spelled);
    return entry.text;
  };
  const std::string server = lowercase(text({"serving_type"}));
  if (!server.empty() && server != "tensorrt" && server != "tftrt" && server != "tensorkiln") {
    refuse("'serving_type' must be tensorkiln, tensorrt or tftrt, not '{}'", printable(server));
  }
  BuildRequest request;
  request.input_model = text({std::begin(kModelKeys), std::end(kModelKeys)});
  request.destination.export_path = text({"export_path"});
  request.destination.model_name = text({"model_name"});
  if (const auto version = take_entry(entries, {"version"})) request.destination.version = version->as_integer();
  if (const auto shapes = take_entry(entries, {"input_shapes"})) request.input_shapes = shapes->as_shapes();
  if (const auto formats = take_entry(entries, {"input_formats"})) {
    for (const std::string& word : formats->as_words()) {
      const std::string label = lowercase(word);
      request.destination.input_formats.push_back(label == "null" || label == "none" ? "" : label);
    }
  }
  request.destination.input_signatures = take_names(entries, {"input_signatures"});
  request.destination.output_signatures = take_names(entries, {"output_signatures"});
  const std::vector<std::string> inputs = take_names(entries, {"input_names", "input_layer_names"}),
                                 outputs = take_names(entries, {"output_names", "output_layer_names"});
  request.config = config_of(std::move(entries));

  if (!inputs.empty() && !request.config.inputs.empty()) refuse("give 'input_names' or 'inputs', not both");
  if (!outputs.empty() && !request.config.outputs.empty()) refuse("give 'output_names' or 'outputs', not both");
  for (const std::string& name : inputs) request.config.inputs.emplace_back().name = name;
  if (!outputs.empty()) request.config.outputs = outputs;
  return request;
}

Config with_input_shapes(Config config, const std::vector<Ints>& shapes, bool add_batch) {
  if (config.inputs.empty()) config.inputs.resize(shapes.size());
  if (config.inputs.size() != shapes.size()) {
    refuse("'input_shapes' has {} entries for {} inputs", shapes.size(), config.inputs.size());
  }
  for (std::size_t i = 0; i < shapes.size(); ++i) {
    Ints shape = shapes[i];
    if (add_batch) shape.insert(shape.begin(), -1);
    if (config.max_batch_size && !shape.empty()) shape[0] = -1;
    config.inputs[i].shape = shape;
  }
  return config;
}

/// The labels, which follow the names that the request gave, in the engine's order.
std::vector<std::string> labels_in_order(const std::vector<std::string>& labels, const std::vector<Input>& named,
                                         const Engine& engine) {
  if (labels.empty() || labels.size() != named.size() || named[0].name.empty()) return labels;
  std::vector<std::string> ordered;
  for (const TensorSpec& spec : engine.inputs()) {
    const auto found = std::find_if(named.begin(), named.end(),
                                    [&](const Input& input) { return names_tensor(input.name, spec.name); });
    ordered.push_back(found == named.end() ? "" : labels[found - named.begin()]);
  }
  return ordered;
}

}  // namespace

BuildRequest BuildRequest::from_json(std::string_view json) { return request_of(json_entries(json, request_keys())); }

BuildRequest BuildRequest::from_json_file(const std::string& path) {
  const Bytes file = Bytes::read(path);
  return with_context([&] { return format("'{}'", path); }, [&] { return from_json(file.text()); });
}

BuildRequest BuildRequest::from_env() { return from_env(process_variables()); }

BuildRequest BuildRequest::from_env(const std::map<std::string, std::string>& variables) {
  std::vector<std::string> keys = request_keys();
  keys.insert(keys.end(), std::begin(kModelKeys), std::end(kModelKeys));
  return request_of(environment_entries(variables, keys));
}

Engine BuildRequest::build() const {
  if (input_model.empty()) {
    refuse(
        "the request names no model: set 'input_model', or in the environment ONNX_PATH, FROZEN_GRAPH_PATH, "
        "SAVED_MODEL_PATH, CHECKPOINT_PATH or PADDLE_PADDLE_PATH");
  }
  if (input_shapes.empty()) return kiln::build(input_model, config);
  // Adlik writes shapes without the batch for some frameworks and with it for others. Only one way fits a model that
  // states its ranks; for the rest, the likelier way goes first.
  const bool add_batch = config.max_batch_size && (input_shapes[0].empty() || input_shapes[0][0] >= 0);
  try {
    return kiln::build(input_model, with_input_shapes(config, input_shapes, add_batch));
  } catch (const ValueError& first) {
    try {
      return kiln::build(input_model, with_input_shapes(config, input_shapes, !add_batch));
    } catch (const ValueError& second) {
      if (std::string_view(first.what()) == second.what()) throw;
      refuse("if 'input_shapes' leave out the batch: {}\nif they include it: {}", (add_batch ? first : second).what(),
             (add_batch ? second : first).what());
    }
  }
}

Published BuildRequest::run() const {
  const JobFiles job;
  check_destination(destination);  // before the long part
  const Engine engine = build();
  Destination ordered = destination;
  ordered.input_formats = labels_in_order(destination.input_formats, config.inputs, engine);
  ordered.input_signatures = labels_in_order(destination.input_signatures, config.inputs, engine);
  return publish(engine, ordered, config.log);
}

}  // namespace kiln
