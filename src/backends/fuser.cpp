#include "backends/fuser.hpp"

#include <utility>

#include "support/format.hpp"

namespace kiln {

Fuser::Fuser(const Backend& backend, const BackendOptions& options, const Lowering& lowering,
             std::function<bool(const Node&)> owns)
    : passes_(backend.fusion_passes()), reporter_(options.reporter), lowering_(lowering), owns_(std::move(owns)) {
  std::erase_if(passes_, [&](const FusionPass& pass) { return !is_enabled(pass.name, options.config); });
}

Region Fuser::form_region(const Node& root) {
  region_.emplace(root);
  for (const FusionPass& pass : passes_) {
    running_ = pass.name;
    pass.run(*this);
  }
  return *region_;
}

bool Fuser::offer(const Node& node, const Node& reader, const std::function<Objection()>& objection) {
  const Objection why = owns(node) ? objection() : "it runs in another segment";
  if (why.empty()) {
    region_->add({&node, &reader, running_});
  } else {
    report_decline(reporter_, running_, node, reader, why);
  }
  return why.empty();
}

Region Fuser::with(const Node& node, const Node& reader) const {
  Region grown = *region_;
  grown.add({&node, &reader, running_});
  return grown;
}

Objection Fuser::objection_to_hiding(Value value) const {
  if (graph().is_output(value)) return "its result is an output";
  return graph().only_user(value) == nullptr || lowering_.is_needed(value) ? "another node reads its result" : "";
}

void report_decline(const Reporter& reporter, DevicePass pass, const Node& node, const Node& reader, Objection why) {
  reporter.debug(format("{} keeps {} apart from {}: {}", name_of(pass), node.describe(), reader.describe(), why));
}

}  // namespace kiln
