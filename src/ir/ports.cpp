#include "ir/ports.hpp"

#include <algorithm>

#include "support/format.hpp"

namespace kiln {

std::optional<std::size_t> find_port(std::span<const Port> ports, std::string_view name) {
  auto found = std::ranges::find(ports, name, &Port::name);
  if (found == ports.end()) {
    found = std::ranges::find_if(ports, [&](const Port& port) { return names_tensor(name, port.name); });
  }
  if (found == ports.end()) return std::nullopt;
  return found - ports.begin();
}

void refuse_port(std::span<const Port> ports, std::string_view name, std::string_view kind, std::string_view owner) {
  std::vector<std::string> names;
  for (const Port& port : ports) names.push_back(port.name);
  refuse("{} has no {} '{}'; it has: {}.{}", owner, kind, printable(name), printable(join(names)),
         suggestion(name, names));
}

std::size_t required_port(std::span<const Port> ports, std::string_view name, std::string_view kind,
                          std::string_view setting) {
  if (const auto index = find_port(ports, name)) return *index;
  refuse_port(ports, name, kind, format("{}: the model", setting));
}

}  // namespace kiln
