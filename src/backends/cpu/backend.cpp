#include "backends/concat_chaining.hpp"
#include "backends/cpu/byte_functions.hpp"
#include "backends/cpu/cpu.hpp"
#include "backends/cpu/denormals.hpp"
#include "backends/cpu/fusion.hpp"
#include "backends/cpu/lower.hpp"
#include "backends/cpu/packed_steps.hpp"
#include "backends/cpu/prepare.hpp"
#include "backends/cpu/tuner.hpp"
#include "backends/fp8_emulation.hpp"
#include "support/format.hpp"

namespace kiln::cpu {
namespace {

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(const BackendOptions& options)
      : options_(options),
        device_(std::make_shared<Device>(chosen_instruction_set(),
                                         options.config.threads ? *options.config.threads : usable_cores())) {}

  std::string name() const override { return "cpu"; }
  /// Every saved choice of algorithm is valid on every processor.
  std::string fingerprint() const override { return "cpu"; }
  std::unique_ptr<Queue> create_queue() const override { return std::make_unique<Queue>(); }
  std::shared_ptr<void> allocate(std::size_t bytes) const override {
    return bytes >= kHugePage ? map_pages(bytes) : Backend::allocate(bytes);
  }

  std::optional<Graph> prepare(const Graph& graph) const override {
    std::optional<Graph> prepared = emulate_fp8(graph);
    const auto apply = [&](auto rewrite, const auto&... more) {
      if (std::optional<Graph> next = rewrite(prepared ? *prepared : graph, more...)) prepared = std::move(next);
    };
    apply(widen_halves, options_.config, device_->set.amx);
    apply(simplify_for_kernels);
    if (is_enabled(DevicePass::kByteFunctionFusion, options_.config)) apply(join_byte_functions, options_.reporter);
    if (is_enabled(DevicePass::kConcatChaining, options_.config)) apply(chain_concats, options_.reporter, nullptr);
    return prepared;
  }

  std::optional<std::string> declines(const Node& node) const override {
    if (const auto* opaque = node.op.as<op::Opaque>()) return format("'{}' is not a core op", printable(opaque->name));
    if (node.op.is<op::Recurrent>()) return "the CPU runs a recurrence as a Loop";
    return std::nullopt;
  }

  std::vector<FusionPass> fusion_passes() const override {
    return {{DevicePass::kDepthwiseFusion, [this](Fuser& fuser) { fuse_depthwise_chain(fuser, *device_); }},
            {DevicePass::kPrologueFusion, [this](Fuser& fuser) { fuse_prologue(fuser, *device_); }}};
  }

  std::vector<Step> lower(const Region& region, const Lowering& lowering) override {
    if (!is_better_in_bfloats(region.root(), lowering, *device_)) {
      if (std::optional<Step> step = packed_.lower(region.root(), device_)) return {std::move(*step)};
    }
    return lower_region(region, device_);
  }

  void finish(std::span<Step* const> steps, const Lowering& lowering,
              const std::function<Trial(const Bindings&)>& /*trial*/) override {
    choose_algorithms(device_, steps, lowering.shapes[0], options_);
    WeightArena arena;
    std::vector<CpuKernel*> kernels;
    std::size_t total = 0;
    for (const Step* step : steps) {
      auto* kernel = dynamic_cast<CpuKernel*>(step->kernel.get());
      if (kernel == nullptr) continue;
      kernel->flushes_denormals = may_flush_denormals(*step);
      if (kernel->weight_bytes() == 0) continue;
      kernels.push_back(kernel);
      arena.expect(kernel->weight_bytes());
      total += kernel->weight_bytes();
    }
    // Weights are in memory twice while they are packed, so the largest go first, while there is room.
    std::ranges::stable_partition(kernels, [&](const CpuKernel* kernel) { return kernel->weight_bytes() > total / 8; });
    for (std::size_t i = 0; i < kernels.size(); ++i) {
      options_.reporter.progress("packing weights", static_cast<double>(i) / static_cast<double>(kernels.size()));
      kernels[i]->pack(arena, lowering.release);
    }
  }

 private:
  BackendOptions options_;
  std::shared_ptr<Device> device_;
  PackedSteps packed_;
};

}  // namespace

std::unique_ptr<Backend> make_backend(const BackendOptions& options) {
  if (options.config.threads.value_or(1) < 1) refuse("threads must be at least 1, not {}", *options.config.threads);
  return std::make_unique<CpuBackend>(options);
}

std::string describe_machine() {
  const int threads = usable_cores();
  return format("{}, {}, {} thread{}", processor_name(), chosen_instruction_set().name, threads,
                threads == 1 ? "" : "s");
}

}  // namespace kiln::cpu
