// The reference as a device: one step for each node, on dense operands.
#include <algorithm>
#include <cmath>

#include "backends/faults.hpp"
#include "backends/reference/reference.hpp"
#include "support/format.hpp"
#include "support/numeric.hpp"

namespace kiln::reference {
namespace {

/// An infinity in a 16-bit result is an overflow if the same op, without its last rounding, gives a finite number
/// there.
bool has_overflow(Op op, const Bindings& symbols, const Arguments& arguments) {
  const Tensor rounded = Tensor::copy_of(arguments.outputs[0]), exact(DType::kFloat32, rounded.shape());
  if (std::ranges::none_of(rounded.to_doubles(), [](double x) { return std::isinf(x); })) return false;
  std::vector<Tensor> wide;
  std::vector<TensorView> operands;
  std::vector<DType> types;
  for (const TensorView& input : arguments.inputs) {
    operands.push_back(wide.emplace_back(Tensor::copy_of(input).cast(compute_type(input.dtype))).view());
    types.push_back(input.dtype);
  }
  Program program = is_product(op) ? *epilogue_of(op) : is_elementwise(op) ? to_program(op, types) : Program();
  if (!program.empty()) {
    program.code.back().type = DType::kFloat32;
    op = is_product(op) ? with_epilogue(op, program) : op::Map{program};
  }
  reference::run(op, symbols, operands, std::vector{exact.view()});
  return has_overflowed(exact, rounded);
}

/// Unlike a tuned kernel's launch, this one allocates its temporaries as it runs.
class ReferenceLaunch final : public Launch {
 public:
  ReferenceLaunch(const Op& op, bool reports_overflow, Bindings symbols)
      : op_(op), reports_overflow_(reports_overflow), symbols_(std::move(symbols)) {}

  void run(const Arguments& arguments, Queue& /*queue*/) override {
    reference::run(op_, symbols_, arguments.inputs, arguments.outputs);
    if (reports_overflow_ && has_overflow(op_, symbols_, arguments)) refuse_fault(Fault::kOverflow);
  }

 private:
  Op op_;
  bool reports_overflow_;
  Bindings symbols_;
};

class ReferenceKernel final : public Kernel {
 public:
  ReferenceKernel(const Op& op, bool reports_overflow) : op_(op), reports_overflow_(reports_overflow) {}

  std::string name() const override { return "reference"; }
  std::unique_ptr<Launch> bind(const Arguments& /*shapes*/, const Bindings& symbols) const override {
    return std::make_unique<ReferenceLaunch>(op_, reports_overflow_, symbols);
  }

 private:
  Op op_;
  bool reports_overflow_;
};

class ReferenceBackend final : public Backend {
 public:
  explicit ReferenceBackend(Config config) : config_(std::move(config)) {}

  std::string name() const override { return "reference"; }
  std::string fingerprint() const override { return "reference"; }
  std::unique_ptr<Queue> create_queue() const override { return std::make_unique<Queue>(); }

  std::optional<std::string> declines(const Node& node) const override {
    if (const auto* opaque = node.op.as<op::Opaque>()) return format("'{}' is not a core op", printable(opaque->name));
    return std::nullopt;
  }
  std::vector<Step> lower(const Region& region, const Lowering& /*lowering*/) override {
    const Node& node = region.root();
    return {make_step(node, reports_overflow(node, config_))};
  }

 private:
  Config config_;
};

}  // namespace

Step make_step(const Node& node, bool reports_overflow) {
  Step step{.nodes = {&node}, .kernel = std::make_shared<ReferenceKernel>(node.op, reports_overflow)};
  for (const Value input : node.inputs) step.inputs.push_back(dense(input));
  for (const Value output : node.outputs()) step.outputs.push_back(whole(output));
  return step;
}

std::unique_ptr<Backend> make_backend(const Config& config) { return std::make_unique<ReferenceBackend>(config); }

}  // namespace kiln::reference
