#include "cli/overwriting.hpp"

#include <algorithm>
#include <filesystem>
#include <protozero/pbf_writer.hpp>

#include "kiln/kiln.hpp"
#include "support/files.hpp"
#include "support/format.hpp"

namespace kiln::cli {
namespace {

namespace fs = std::filesystem;

bool is_named_as_model_part(const std::string& name) {
  constexpr std::string_view kEndings[] = {".params", "-symbol.json", ".pdiparams", ".pdmodel",   "__model__",
                                           ".pb",     ".index",       ".meta",      "__params__", ".pbtxt"};
  return name.find(".data-0") != std::string::npos ||
         std::ranges::any_of(kEndings, [&](std::string_view ending) { return name.ends_with(ending); });
}

/// Looks for ONNX's key and value, which saves parsing the model.
bool is_external_data_of(const std::string& model, const std::string& name) {
  if (!is_file(model)) return false;
  const Bytes bytes = Bytes::map(model);
  return std::ranges::any_of(std::initializer_list<std::string>{name, "./" + name}, [&](const std::string& location) {
    std::string entry = "location";
    protozero::pbf_writer(entry).add_string(2, location);
    return bytes.text().find(entry) != std::string_view::npos;
  });
}

/// `model` is a file, a folder or a checkpoint's prefix.
bool is_part_of(const std::string& path, const std::string& model) {
  if (model.empty() || !is_file(path)) return false;
  if (is_engine_file(model) || (is_file(model) && data_format(model) != DataFormat::kUnknown)) return false;
  std::error_code failure;
  const fs::path relative = fs::relative(path, is_folder(model) ? model : parent_folder(model), failure);
  if (relative.empty() || *relative.begin() == "..") return false;
  return is_named_as_model_part(relative) || is_external_data_of(model, relative);
}

}  // namespace

void check_writable(const std::string& path, const std::vector<std::string>& sources) {
  for (const std::string& source : sources) {
    std::error_code missing;
    if (fs::equivalent(path, source, missing)) refuse("cannot write '{}': the command also reads it", printable(path));
    if (is_part_of(path, source)) refuse("cannot write '{}': it holds a model's graph or weights", printable(path));
  }
  const AtomicFile trial(path);
}

}  // namespace kiln::cli
