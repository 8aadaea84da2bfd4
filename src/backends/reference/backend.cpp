// The reference as a device: one step for each node, on dense operands.
#include "backends/reference/reference.hpp"
#include "support/format.hpp"

namespace kiln::reference {
namespace {

/// Unlike a tuned kernel's launch, this one allocates its temporaries as it runs.
class ReferenceLaunch final : public Launch {
 public:
  ReferenceLaunch(const Op& op, Bindings symbols) : op_(op), symbols_(std::move(symbols)) {}

  void run(const Arguments& arguments, Queue& /*queue*/) override {
    reference::run(op_, symbols_, arguments.inputs, arguments.outputs);
  }

 private:
  Op op_;
  Bindings symbols_;
};

class ReferenceKernel final : public Kernel {
 public:
  explicit ReferenceKernel(const Op& op) : op_(op) {}

  std::string name() const override { return "reference"; }
  std::unique_ptr<Launch> bind(const Arguments& /*shapes*/, const Bindings& symbols) const override {
    return std::make_unique<ReferenceLaunch>(op_, symbols);
  }

 private:
  Op op_;
};

class ReferenceBackend final : public Backend {
 public:
  std::string name() const override { return "reference"; }
  std::string fingerprint() const override { return "reference"; }
  std::unique_ptr<Queue> create_queue() const override { return std::make_unique<Queue>(); }

  std::optional<std::string> declines(const Node& node) const override {
    if (const auto* opaque = node.op.as<op::Opaque>()) return format("'{}' is not a core op", printable(opaque->name));
    return std::nullopt;
  }
  std::vector<Step> lower(const Node& node, const Lowering& /*lowering*/) override { return {make_step(node)}; }
};

}  // namespace

Step make_step(const Node& node) {
  Step step{.nodes = {&node}, .kernel = std::make_shared<ReferenceKernel>(node.op)};
  for (const Value input : node.inputs) step.inputs.push_back(dense(input));
  for (const Value output : node.outputs()) step.outputs.push_back(whole(output));
  return step;
}

std::unique_ptr<Backend> make_backend() { return std::make_unique<ReferenceBackend>(); }

}  // namespace kiln::reference
