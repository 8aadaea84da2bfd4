#include "plugins/onnxruntime/context_node.hpp"

#include <filesystem>

#include "kiln/info.hpp"
#include "plugins/onnxruntime/values.hpp"
#include "support/files.hpp"
#include "support/format.hpp"
#include "support/hash.hpp"
#include "support/text.hpp"

namespace kiln::ort {
namespace {

/// A protobuf message holds 2 GiB in all, so larger engines than this always get files of their own.
constexpr std::size_t kLargestEmbedded = std::size_t{3} << 29;

template <class T>
T attribute_or(Ort::ConstNode node, const char* name, T value) {
  Ort::ConstOpAttr attribute;
  if (node.GetAttributeByName(name, attribute).IsOK() && attribute) Ort::ThrowOnError(attribute.GetValue(value));
  return value;
}

Ort::OpAttr text_attribute(const char* name, std::string_view text) {
  return {name, text.data(), static_cast<int>(text.size()), ORT_OP_ATTR_STRING};
}

std::vector<std::string> names_of(const std::vector<Ort::ConstValueInfo>& values) {
  std::vector<std::string> names;
  for (const Ort::ConstValueInfo& value : values) names.push_back(value.GetName());
  return names;
}

void add_initializer_names(Ort::ConstGraph graph, std::string& lines) {
  for (const Ort::ConstNode& node : graph.GetNodes()) {
    for (const Ort::ConstValueInfo& value : values_read_by(node)) {
      if (value.IsConstantInitializer()) lines += value.GetName() + "\n";
    }
    for (const auto& [name, body] : node.GetSubgraphs()) add_initializer_names(body, lines);
  }
}

Engine read_engine(Ort::ConstNode node, const std::string& model_path, const Options& options) {
  // A program gives the same options to the session that compiles and to those that load.
  const Config& given = options.config;
  const Config config{.device = given.device,
                      .plugins = given.plugins,
                      .threads = given.threads,
                      .timing_cache = given.timing_cache,
                      .cuda_graph = given.cuda_graph,
                      .replan = given.replan,
                      .log = given.log};
  const auto context = attribute_or<std::string>(node, "ep_cache_context", "");
  if (attribute_or<std::int64_t>(node, "embed_mode", 1) != 0) return load(std::as_bytes(std::span(context)), config);
  const std::string& beside = model_path.empty() ? options.context_path : model_path;
  if (beside.empty()) {
    refuse("the engine is in the file '{}': open the model by its path, or set ep.context_file_path",
           printable(context));
  }
  return load(path_inside(parent_folder(beside), context), config);
}

}  // namespace

bool is_our_context_node(Ort::ConstNode node) {
  return node.GetOperatorType() == "EPContext" && attribute_or<std::string>(node, "source", "") == kProviderName;
}

Ort::Node make_context_node(const Engine& engine, Ort::ConstNode fused, Ort::ConstGraph graph, const Options& options) {
  const std::vector<std::byte> image = engine.serialize();
  const std::string_view bytes(reinterpret_cast<const char*>(image.data()), image.size());
  const std::filesystem::path beside = options.context_path.empty() ? graph.GetModelPath() : options.context_path;
  const std::int64_t embeds = bytes.size() <= kLargestEmbedded && (options.embeds_engines || beside.empty());
  // The name follows from the contents, so that no other model's engine is overwritten.
  const std::string file = embeds ? "" : format("{}_{:016x}.kiln", beside.stem().string(), checksum(bytes));
  if (!embeds) {
    if (beside.empty()) refuse("an engine of {} needs a file: set ep.context_file_path", format_bytes(bytes.size()));
    write_file(beside.parent_path() / file, bytes);
  }
  std::string initializers = "\n";  // An attribute cannot be empty.
  add_initializer_names(graph, initializers);
  std::vector<Ort::OpAttr> attributes;
  attributes.push_back(text_attribute("notes", initializers));
  attributes.push_back(text_attribute("source", kProviderName));
  attributes.push_back(text_attribute("ep_sdk_version", version()));
  attributes.push_back(text_attribute("ep_cache_context", embeds ? bytes : std::string_view(file)));
  attributes.emplace_back("embed_mode", &embeds, 1, ORT_OP_ATTR_INT);
  return {"EPContext", "com.microsoft", fused.GetName(), names_of(fused.GetInputs()), names_of(fused.GetOutputs()),
          attributes};
}

Engine load_context_node(Ort::ConstNode node, const std::string& model_path, const Options& options) {
  Engine engine = read_engine(node, model_path, options);
  const auto require_unreplaced = [&](const std::string& name) {
    if (name.empty() || !replaces_initializer(options, name)) return;
    refuse(
        "the session's options replace the initializer '{}', but this compiled model holds it inside an engine. "
        "Compile the "
        "original model again with those options",
        printable(name));
  };
  const auto notes = attribute_or<std::string>(node, "notes", "");
  for (const std::string_view name : lines_of(notes)) require_unreplaced(std::string(name));
  // Release 0.2 wrote no notes.
  for (const TensorSpec& weight : engine.weights()) require_unreplaced(weight.name);
  return engine;
}

}  // namespace kiln::ort
