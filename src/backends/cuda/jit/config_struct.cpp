#include "backends/cuda/jit/config_struct.hpp"

#include <cctype>

#include "backends/cuda/jit/codegen.hpp"
#include "support/format.hpp"

namespace kiln::cuda {

void ConfigStruct::type(std::string_view name, DType dtype) {
  members_ += format("  using {} = {};\n", name, device_type(dtype));
}

void ConfigStruct::integer(std::string_view name, std::int64_t value) {
  members_ += format("  static constexpr int {} = {};\n", name, static_cast<int>(value));
}

void ConfigStruct::constant(std::string_view name, bool value) {
  members_ += format("  static constexpr bool {} = {};\n", name, value);
}

void ConfigStruct::constant(std::string_view name, double value) {
  members_ += format("  static constexpr f64 {} = {:.17e};\n", name, value);
}

void ConfigStruct::function(std::string_view signature, std::string_view expression) {
  members_ += format("  DEV auto {} const {{ return {}; }}\n", signature, expression);
}

void ConfigStruct::static_function(std::string_view signature, std::string_view expression) {
  members_ += format("  static DEV auto {} {{ return {}; }}\n", signature, expression);
}

std::string ConfigStruct::text(std::string_view head) const { return format("struct {} {{\n{}}};\n", head, members_); }

std::string camel_case(std::string_view name) {
  std::string result;
  for (std::size_t i = 0; i < name.size(); ++i) {
    const bool starts_word = i == 0 || name[i - 1] == '_';
    if (name[i] != '_') result += starts_word ? static_cast<char>(std::toupper(name[i])) : name[i];
  }
  return result;
}

}  // namespace kiln::cuda
