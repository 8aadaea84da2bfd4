#include "backends/region.hpp"

#include <algorithm>

namespace kiln {

std::vector<const Node*> Region::nodes() const {
  std::vector<const Node*> nodes = {root_};
  for (const Member& member : members_) nodes.push_back(member.node);
  return nodes;
}

bool Region::contains(const Node& node) const {
  return &node == root_ || std::ranges::count(members_, &node, &Member::node) > 0;
}

bool Region::has(const Node& node, DevicePass pass) const {
  return std::ranges::any_of(members_,
                             [&](const Member& member) { return member.node == &node && member.pass == pass; });
}

const Node* Region::fused_into(const Node& reader, DevicePass pass) const {
  const auto found = std::ranges::find_if(
      members_, [&](const Member& member) { return member.reader == &reader && member.pass == pass; });
  return found == members_.end() ? nullptr : found->node;
}

}  // namespace kiln
