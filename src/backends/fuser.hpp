// Forms regions, by running a back end's fusion passes on one root at a time.
//
// Roots go from the last node to the first, and each region is lowered before the next is formed: whether a result has
// to be stored depends on the kernels that were chosen for its readers.
#pragma once

#include <functional>
#include <string_view>
#include <vector>

#include "backends/backend.hpp"

namespace kiln {

/// Why a fusion is declined; empty if it is not.
using Objection = std::string_view;

/// What a fusion pass sees.
class Fuser {
 public:
  /// `owns` says whether a node is in the segment that is being lowered.
  Fuser(const Backend& backend, const BackendOptions& options, const Lowering& lowering,
        std::function<bool(const Node&)> owns);

  /// Runs each pass that is not disabled.
  Region form_region(const Node& root);

  const Region& region() const { return *region_; }
  const Node& root() const { return region_->root(); }
  const Lowering& lowering() const { return lowering_; }
  const Graph& graph() const { return lowering_.graph; }
  bool owns(const Node& node) const { return owns_(node); }

  /// Adds `node` for its `reader`, unless it is in another segment or there is an objection, which goes to the debug
  /// log. Says whether it was added.
  bool offer(const Node& node, const Node& reader, const std::function<Objection()>& objection);
  /// The region as it would be after that.
  Region with(const Node& node, const Node& reader) const;
  /// To leaving `value` unstored, for a node that reads it directly.
  Objection objection_to_hiding(Value value) const;

 private:
  std::vector<FusionPass> passes_;
  Reporter reporter_;
  const Lowering& lowering_;
  std::function<bool(const Node&)> owns_;
  std::optional<Region> region_;
  DevicePass running_ = {};
};

/// Tells the debug log why a pass left a node as it was.
void report_decline(const Reporter& reporter, DevicePass pass, const Node& node, const Node& reader, Objection why);

}  // namespace kiln
