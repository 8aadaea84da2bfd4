#pragma once

#include <functional>
#include <vector>

#include "ir/graph.hpp"
#include "passes/device_passes.hpp"

namespace kiln {

/// The nodes that a back end lowers together: a root, and earlier nodes whose work its kernels do as well. It is the
/// one form of fusion. Only a fusion pass adds a node, and lowering takes over no other.
class Region {
 public:
  struct Member {
    const Node* node;
    const Node* reader;  ///< Of its result, perhaps through views: the root, or an earlier member.
    DevicePass pass;
  };

  explicit Region(const Node& root) : root_(&root) {}

  const Node& root() const { return *root_; }
  const std::vector<Member>& members() const { return members_; }
  /// The root, and then the members.
  std::vector<const Node*> nodes() const;
  bool contains(const Node& node) const;
  /// Whether `pass` added `node`.
  bool has(const Node& node, DevicePass pass) const;
  /// The first node that `pass` added for `reader`, or null.
  const Node* fused_into(const Node& reader, DevicePass pass) const;

  void add(const Member& member) { members_.push_back(member); }
  void drop_if(const std::function<bool(const Member&)>& is_dropped) { std::erase_if(members_, is_dropped); }

 private:
  const Node* root_;
  std::vector<Member> members_;
};

}  // namespace kiln
