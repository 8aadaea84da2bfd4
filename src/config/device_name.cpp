#include "config/device_name.hpp"

#include <charconv>

#include "support/format.hpp"

namespace kiln {

std::optional<int> numbered_gpu(std::string_view name) {
  if (!name.starts_with("cuda:")) return std::nullopt;
  int ordinal = -1;
  const char* const end = name.data() + name.size();
  if (std::from_chars(name.data() + 5, end, ordinal).ptr != end || ordinal < 0) return std::nullopt;
  return ordinal;
}

void check_device_name(std::string_view name) {
  if (name.empty() || name == "auto" || name == "cpu" || name == "reference" || name == "cuda") return;
  if (!numbered_gpu(name)) refuse("'{}' is none of auto, cpu, cuda, cuda:N and reference", printable(name));
}

}  // namespace kiln
