// Finds a model's two files.
#include "readers/mxnet/mxnet.hpp"

#include <algorithm>

#include "readers/dataflow/json.hpp"
#include "readers/dataflow/model_files.hpp"
#include "readers/mxnet/formats.hpp"
#include "readers/mxnet/rules.hpp"

namespace kiln::mxnet {
namespace {

constexpr std::string_view kSymbolSuffix = "-symbol.json", kParamsSuffix = ".params";

bool is_symbol_file(std::string_view bytes) {
  const auto holds = [&](std::string_view key) { return bytes.find(key) != std::string_view::npos; };
  return starts_as_json_object(bytes) && holds("\"nodes\"") && (holds("\"arg_nodes\"") || holds("\"op\""));
}

/// "net" for "net-symbol.json", "net.json", "net-0012.params" and "net.params".
std::string prefix_of(std::string path) {
  if (path.ends_with(kSymbolSuffix)) return path.substr(0, path.size() - kSymbolSuffix.size());
  if (path.ends_with(".json")) return path.substr(0, path.size() - 5);
  if (path.ends_with(kParamsSuffix)) path.resize(path.size() - kParamsSuffix.size());
  const std::size_t dash = path.find_last_not_of("0123456789");
  return dash != std::string::npos && path[dash] == '-' && path.size() - dash > 4 ? path.substr(0, dash) : path;
}

/// The symbol files that a prefix, a folder or a parameter file leads to.
std::vector<std::string> symbols_for(const std::string& path) {
  if (is_folder(path) && !is_file(path + std::string(kSymbolSuffix))) {
    std::vector<std::string> symbols = files_in(path);
    std::erase_if(symbols, [](const std::string& file) { return !file.ends_with(kSymbolSuffix); });
    return symbols;
  }
  for (const std::string& prefix : {path, prefix_of(path)}) {
    if (is_file(prefix + std::string(kSymbolSuffix))) return {prefix + std::string(kSymbolSuffix)};
  }
  return {};
}

std::string params_beside(const std::string& symbol) {
  const std::string prefix = prefix_of(file_name(symbol));
  std::vector<std::string> epochs = files_in(parent_folder(symbol));
  std::erase_if(epochs, [&](const std::string& file) {
    return !file.ends_with(kParamsSuffix) || prefix_of(file_name(file)) != prefix;
  });
  return only_one(epochs, "epochs", "choose one with the setting 'params'");
}

const RuleTable& rule_table() {
  static const RuleTable table = {arithmetic_rules(), layer_rules(),     tensor_rules(),
                                  sequence_rules(),   detection_rules(), control_rules()};
  return table;
}

bool recognises(const ModelSource& source) {
  if (source.bytes.size() > 0) return is_symbol_file(source.bytes.text()) || is_params_file(source.bytes.text());
  return !source.path.empty() && !is_file(source.path) && !symbols_for(source.path).empty();
}

void read(const ModelSource& source, ReadContext& context) {
  const Config& config = context.config;
  Bytes symbol = source.bytes;
  std::string symbol_path = source.path, params_path = config.params;
  if (!is_symbol_file(symbol.text())) {
    symbol_path = only_one(symbols_for(source.path), "models", "name one of them");
    if (symbol_path.empty()) {
      refuse(
          "it holds MXNet parameters but no graph, and there is no '{}{}'. Name the symbol file, and give this one as "
          "the setting 'params'",
          printable(prefix_of(source.path)), kSymbolSuffix);
    }
    if (params_path.empty() && is_params_file(symbol.text())) params_path = source.path;
    symbol = Bytes::read(symbol_path);
  }

  Parameters parameters;
  std::string origin = "the arrays that were given";
  for (const auto& [name, array] : config.param_arrays) {
    parameters[without_role(name)] = array.dtype() == DType::kFloat64 ? array.cast(DType::kFloat32) : array;
  }
  if (parameters.empty()) {
    if (params_path.empty() && !symbol_path.empty()) params_path = params_beside(symbol_path);
    origin = params_path.empty() ? "any file: there is no .params file of the same prefix"
                                 : format("'{}'", printable(params_path));
    if (!params_path.empty()) {
      const Bytes file = Bytes::read(params_path);
      parameters = with_context([&] { return origin; }, [&] { return read_params(file); });
    }
  }

  Network network = read_symbol(symbol.text(), parameters);
  network.parameter_source = origin;
  guess_shapes(network);
  convert(network, rule_table(), "MXNet", context);
}

std::optional<Parameters> read_weights(const ModelSource& source, const std::vector<std::string>& /*stored_weights*/) {
  return is_params_file(source.bytes.text()) ? std::optional(read_params(source.bytes)) : std::nullopt;
}

}  // namespace
}  // namespace kiln::mxnet

namespace kiln {

Reader mxnet_reader() {
  return {"MXNet", mxnet::recognises, mxnet::read, [] { return mxnet::rule_table().types(); }, mxnet::read_weights};
}

}  // namespace kiln
