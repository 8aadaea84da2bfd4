// Finds a model's program and parameters.
#include "readers/paddle/paddle.hpp"

#include "readers/dataflow/model_files.hpp"
#include "readers/paddle/formats.hpp"
#include "readers/paddle/rules.hpp"

namespace kiln::paddle {
namespace {

bool is_program(std::string_view bytes) { return is_pir_program(bytes) || is_legacy_program(bytes); }

std::string without_extension(const std::string& path) {
  const std::size_t dot = path.find_last_of("./");
  return dot != std::string::npos && path[dot] == '.' ? path.substr(0, dot) : path;
}

std::string folder_of(const std::string& path) { return parent_folder(path).empty() ? "." : parent_folder(path); }

/// Where a model was saved in both forms, the newer.
std::string program_with_prefix(const std::string& prefix) {
  for (const char* suffix : {".json", ".pdmodel"}) {
    if (is_file(prefix + suffix) && is_program(Bytes::read(prefix + suffix).text())) return prefix + suffix;
  }
  return {};
}

std::vector<std::string> programs_in(const std::string& folder) {
  std::vector<std::string> programs;
  for (const std::string& file : files_in(folder)) {
    const std::string name = file_name(file);
    const bool has_program_name = name.ends_with(".json") || name.ends_with(".pdmodel");
    if (has_program_name ? program_with_prefix(without_extension(file)) == file
                         : (name == "__model__" || name == "model") && is_legacy_program(Bytes::read(file).text())) {
      programs.push_back(file);
    }
  }
  return programs;
}

/// The programs that a prefix, a folder or a parameter file leads to.
std::vector<std::string> programs_for(const std::string& path) {
  const std::string program = program_with_prefix(is_file(path) ? without_extension(path) : path);
  if (!program.empty()) return {program};
  if (is_folder(path)) return programs_in(path);
  return is_file(path) && without_extension(path) == path ? programs_in(folder_of(path)) : std::vector<std::string>();
}

/// A file of all the parameters, or else the folder that may have a file for each.
std::string params_beside(const std::string& program) {
  std::string folder = folder_of(program);
  for (const std::string& path :
       {without_extension(program) + ".pdiparams", folder + "/__params__", folder + "/params"}) {
    if (is_file(path)) return path;
  }
  return folder;
}

void load_params(Network& network, const std::string& path) {
  network.parameter_source = format("'{}'", printable(path));
  if (is_folder(path)) {
    network.parameter_source += ", which has no .pdiparams file of the program's name";
    return load_separate_params(network, path);
  }
  const Bytes file = Bytes::read(path);
  with_context([&] { return network.parameter_source; },
               [&] { load_param_arrays(network, read_combined_params(file, parameter_names(network))); });
}

/// Four-dimensional inputs have the layout of the first convolution.
void mark_image_inputs(Network& network) {
  for (const Operation& operation : network.operations) {
    if (!operation.type.ends_with("conv2d")) continue;
    const auto layout = operation.attributes.find("data_format");
    const bool last = layout != operation.attributes.end() && layout->second.text == "NHWC";
    for (Variable& variable : network.variables) {
      if (variable.producer < 0 && variable.shape && variable.shape->size() == 4)
        variable.format = last ? "nhwc" : "nchw";
    }
    return;
  }
}

const RuleTable& rule_table() {
  static const RuleTable table = {arithmetic_rules(),   reduction_rules(), layer_rules(),
                                  window_rules(),       tensor_rules(),    indexing_rules(),
                                  quantization_rules(), detection_rules(), control_rules()};
  return table;
}

bool recognises(const ModelSource& source) {
  if (source.bytes.size() > 0) return is_program(source.bytes.text()) || is_params_file(source.bytes.text());
  return !source.path.empty() && !is_file(source.path) && !programs_for(source.path).empty();
}

void read(const ModelSource& source, ReadContext& context) {
  const Config& config = context.config;
  Bytes program = source.bytes;
  std::string program_path = source.path, params_path = config.params;
  if (!is_program(program.text())) {
    program_path = only_one(programs_for(source.path), "programs", "name one of them");
    if (program_path.empty()) {
      refuse(
          "it holds Paddle parameters, but there is no .json or .pdmodel program of the same name. Name the program, "
          "and give this file as the setting 'params'");
    }
    if (params_path.empty() && is_file(source.path)) params_path = source.path;
    program = Bytes::read(program_path);
  }

  Network network = is_pir_program(program.text()) ? read_pir_program(program.text())
                                                   : read_legacy_program(program.text(), rule_table());
  if (!config.param_arrays.empty() || (params_path.empty() && program_path.empty())) {
    network.parameter_source = "the arrays that were given";
    load_param_arrays(network, config.param_arrays);
  } else {
    load_params(network, params_path.empty() ? params_beside(program_path) : params_path);
  }
  context.stored_weights = parameter_names(network);
  mark_image_inputs(network);
  convert(network, rule_table(), "Paddle", context);
}

std::optional<std::map<std::string, Tensor>> read_weights(const ModelSource& source,
                                                          const std::vector<std::string>& stored_weights) {
  if (!is_params_file(source.bytes.text())) return std::nullopt;
  if (stored_weights.empty())
    refuse("it holds Paddle parameters, which have no names, and the engine is not of a Paddle model");
  return read_combined_params(source.bytes, stored_weights);
}

}  // namespace
}  // namespace kiln::paddle

namespace kiln {

Reader paddle_reader() {
  return {"Paddle", paddle::recognises, paddle::read, [] { return paddle::rule_table().types(); },
          paddle::read_weights};
}

}  // namespace kiln
