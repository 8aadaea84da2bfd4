#include "refit/weight_files.hpp"

#include <algorithm>
#include <cstring>

#include "compile/read_model.hpp"
#include "execute/feed.hpp"
#include "ir/named_constants.hpp"
#include "support/format.hpp"
#include "support/json.hpp"

namespace kiln {
namespace {

/// The length of its JSON header, if it is a .safetensors file.
std::optional<std::size_t> safetensors_header_size(const Bytes& file) {
  std::uint64_t size = 0;
  if (file.size() <= sizeof size || file.text()[sizeof size] != '{') return std::nullopt;
  std::memcpy(&size, file.data(), sizeof size);
  return size >> 32 == 0 ? std::optional(size) : std::nullopt;
}

DType safetensors_dtype(const std::string& name) {
  const std::map<std::string, DType> types{
      {"F64", DType::kFloat64}, {"F32", DType::kFloat32}, {"F16", DType::kFloat16}, {"BF16", DType::kBFloat16},
      {"I64", DType::kInt64},   {"I32", DType::kInt32},   {"I16", DType::kInt16},   {"I8", DType::kInt8},
      {"U8", DType::kUInt8},    {"BOOL", DType::kBool},
  };
  if (!types.contains(name)) refuse("it has an array of the type '{}', which is not supported", printable(name));
  return types.at(name);
}

std::map<std::string, Tensor> read_safetensors(const Bytes& file, std::size_t header_size) {
  const Json header = parse_json(file.slice(8, header_size).text(), "its header");
  const Bytes data = file.slice(8 + header_size, file.size() - 8 - header_size);
  std::map<std::string, Tensor> arrays;
  try {
    for (const auto& [name, entry] : header.items()) {
      if (name == "__metadata__") continue;
      const auto begin = entry.at("data_offsets").at(0).get<std::size_t>();
      const auto end = entry.at("data_offsets").at(1).get<std::size_t>();
      arrays[name] =
          data.slice(begin, end - begin).as_tensor(safetensors_dtype(entry.at("dtype")), entry.at("shape").get<Ints>());
    }
  } catch (const Json::exception& error) {
    refuse_json("its header", error);
  }
  return arrays;
}

std::optional<NamedWeights> read_arrays_alone(const ModelSource& source, const Model& model) {
  if (!is_file(source.path)) return std::nullopt;
  if (const auto size = safetensors_header_size(source.bytes))
    return NamedWeights{read_safetensors(source.bytes, *size)};
  if (data_format(source.path) == DataFormat::kNpz) {
    NamedWeights weights;
    for (NamedTensor& array : read_arrays(source.path)) weights.arrays[array.name] = std::move(array.tensor);
    return weights;
  }
  for (const Reader& reader : all_readers()) {
    auto arrays = reader.read_weights ? reader.read_weights(source, model.stored_weights) : std::nullopt;
    if (arrays) return NamedWeights{std::move(*arrays), true};
  }
  return std::nullopt;
}

/// An engine keeps no samples, but their shapes may have opened a batch that the model fixes.
void restore_sample_shapes(const Model& model, Config& config) {
  const std::vector<Port>& ports = model.graph->inputs();
  for (std::size_t i = 0; i < config.inputs.size(); ++i) {
    Input& input = config.inputs[i];
    const std::size_t index = input.name.empty() ? i : find_port(ports, input.name).value_or(ports.size());
    if (index >= ports.size() || input.shape || input.min || input.opt || input.max) continue;
    const Value value = ports[index].value;
    for (const Bindings& sizes : model.preferred_shapes) {
      if (!std::ranges::all_of(value.shape(), [&](const Dim& dim) { return dim.try_evaluate(sizes).has_value(); }))
        continue;
      input.samples.emplace_back(value.dtype(), evaluate(value.shape(), sizes), nullptr);
    }
  }
}

}  // namespace

NamedWeights read_weights(const std::string& path, const Model& model) {
  const ModelSource source = open_model(path);
  auto alone = with_context([&] { return path; }, [&] { return read_arrays_alone(source, model); });
  if (alone) return std::move(*alone);
  Config config = model.config;
  config.params.clear();
  restore_sample_shapes(model, config);
  const std::shared_ptr<const Graph> graph = read_model(source, config).graph;
  return {named_constants(*graph, ConstantKinds::kAll), true, graph};
}

}  // namespace kiln
