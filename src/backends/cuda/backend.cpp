#include <algorithm>

#include "backends/cuda/cuda.hpp"
#include "backends/cuda/driver/queue.hpp"
#include "backends/cuda/fusion/fusion.hpp"
#include "backends/cuda/jit/compiler.hpp"
#include "backends/cuda/jit/nvrtc.hpp"
#include "backends/cuda/kernel_switch.hpp"
#include "backends/cuda/offline.hpp"
#include "backends/cuda/ops/control/control.hpp"
#include "backends/cuda/ops/conversion/conversion.hpp"
#include "backends/cuda/ops/faintness/faintness.hpp"
#include "backends/cuda/ops/gemm/few_rows.hpp"
#include "backends/cuda/ops/gemm/sm90/hopper.hpp"
#include "backends/cuda/ops/lower.hpp"
#include "backends/cuda/ops/routes.hpp"
#include "backends/cuda/prepare.hpp"
#include "backends/cuda/rewrites/rewrites.hpp"
#include "backends/cuda/tune/tunable.hpp"
#include "backends/cuda/tune/tuner.hpp"
#include "backends/fp8_emulation.hpp"
#include "support/files.hpp"
#include "support/fork.hpp"
#include "support/format.hpp"

namespace kiln::cuda {
namespace {

constexpr int kOldestCapability = 75;

class CudaBackend final : public Backend {
 public:
  CudaBackend(std::optional<Gpu> gpu, const DeviceProperties& properties, const BackendOptions& options)
      : library_(gpu, properties, options), ordinal_(gpu ? gpu->ordinal() : 0) {}

  std::string name() const override { return format("cuda:{}", ordinal_); }
  std::string fingerprint() const override {
    const DeviceProperties& device = library_.properties();
    return format("{}, {}, {} SMs, {} kernels {}", device.name, device.architecture(), device.sm_count,
                  device.uses_warpgroups() ? "Hopper" : "portable", embedded_sources_key().substr(0, 12));
  }
  std::string rejects(const KernelCache& cache) const override { return why_driver_rejects(cache); }
  Memory memory() const override { return Memory::cuda(ordinal_); }
  std::size_t alignment() const override { return 16; }
  std::shared_ptr<void> allocate(std::size_t bytes) const override { return library_.gpu().allocate(bytes); }
  std::size_t footprint(std::span<const std::size_t> blocks) const override { return footprint_of(blocks); }
  std::size_t overhead_bytes() const override { return library_.overhead_bytes(); }
  std::unique_ptr<Queue> create_queue() const override {
    return std::make_unique<StreamQueue>(library_.gpu(), library_.properties(), library_.config().cuda_graph);
  }

  std::unique_ptr<Steering> create_steering(Queue& queue) const override {
    return control_.steer ? make_graph_steering(static_cast<StreamQueue&>(queue), control_) : nullptr;
  }

  std::optional<std::vector<WeightBlock>> weight_blocks() const override { return library_.uploads(); }
  void wait_until_idle() const override {
    const Gpu::Scope scope(library_.gpu());
    check(driver().synchronize_context(), "wait for the GPU");
  }
  std::function<void(void*)> mark(void* stream) const override { return mark_stream(library_.gpu(), stream); }
  bool convert(Queue& queue, const TensorView& from, void* to, DType dtype, void* doubt) const override {
    const Gpu::Scope scope(library_.gpu());
    if (!conversion_ || !launch_conversion(queue, conversion_, from, to, dtype, doubt)) return false;
    static_cast<StreamQueue&>(queue).mark_progress();
    return true;
  }
  bool report_faint_rows(Queue& queue, std::span<const TensorView> inputs, double least_peak) const override {
    const Gpu::Scope scope(library_.gpu());
    if (!faintness_ || !launch_faintness(queue, faintness_, inputs, least_peak)) return false;
    static_cast<StreamQueue&>(queue).mark_progress();
    return true;
  }

  std::optional<Graph> prepare(const Graph& graph) const override {
    std::optional<Graph> emulated = library_.properties().has_fp8() ? std::nullopt : emulate_fp8(graph);
    std::optional<Graph> turned = turn_integer_operands(emulated ? *emulated : graph);
    if (!turned) turned = std::move(emulated);
    std::optional<Graph> packed = rewrite_layouts(turned ? *turned : graph, library_.properties(), library_.options());
    return packed ? std::move(packed) : std::move(turned);
  }
  std::optional<std::string> declines(const Node& node) const override {
    return declines_layer(node, library_.properties());
  }

  std::vector<FusionPass> fusion_passes() const override { return cuda::fusion_passes(library_); }

  std::vector<Step> lower(const Region& region, const Lowering& lowering) override {
    const RegionJob job{region, lowering, library_};
    std::vector<Step> steps = few_rows_.lower(job, [&] {
      const std::vector<Route> routes = routes_of(job, wgmma_);
      return routes.empty() ? lower_region(job, wgmma_) : lower_rivals(job, routes, choices_);
    });
    for (const Step& step : steps) {
      if (auto* kernel = dynamic_cast<TunableKernel*>(step.kernel.get())) {
        kernel->as_lowered = {step.nodes, step.inputs, step.outputs};
      }
    }
    return steps;
  }

  Step lower_copy(const Node& concat, const ElementwiseWork& copy, const Lowering& lowering) override {
    return lower_elementwise(copy, {Region(concat), lowering, library_});
  }

  void finish(std::span<Step* const> steps, const Lowering& lowering,
              const std::function<Trial(const Bindings&)>& trial) override {
    conversion_ = library_.request(conversion_source());
    faintness_ = library_.request(faintness_source());  // A refit may give any engine a use for it.
    const auto has_subgraphs = [](const Node* node) { return !subgraphs_of(node->op).empty(); };
    if (library_.config().cuda_graph && std::ranges::any_of(lowering.graph.nodes(), has_subgraphs)) {
      control_ = request_control_functions(library_);
    }
    library_.pack_uploads();
    has_raced_ |= choose_kernels(library_, choices_, steps, lowering.shapes, trial);
    library_.save_code();
  }

  bool has_raced() const override { return has_raced_; }

 private:
  Library library_;
  ChoiceCache choices_{library_};
  bool has_raced_ = false;
  int ordinal_;
  hopper::Products wgmma_;
  FewRowProducts few_rows_;
  Function conversion_, faintness_;
  ControlFunctions control_;
};

// Everything but NVRTC, which a load should not wait for.
Availability probe_device(int device) {
  const Driver& api = driver();
  Availability found{is_folder("/proc/driver/nvidia/gpus"), api.problem};
  if (api.version) found.driver = format("CUDA {}.{}", api.version / 1000, api.version % 1000 / 10);
  if (!api.problem.empty()) return found;
  try {
    check_not_forked();
    int count = 0;
    check(api.device_count(&count), "count the GPUs");
    found.gpu_present = count > 0;
    if (device < 0 || device >= count) fail("there is no cuda:{}; the driver sees {} GPU(s)", device, count);
    const DeviceProperties properties = properties_of(device);
    found.device = format("{} ({}, {} SMs)", properties.name, properties.architecture(), properties.sm_count);
    found.capability = properties.capability;
    if (properties.capability < kOldestCapability)
      fail("{} is too old: sm_75 (Turing) or later is needed", found.device);
  } catch (const Error& error) {
    found.run_problem = error.what();
  }
  return found;
}

}  // namespace

Availability probe(int device) {
  Availability found = probe_device(device);
  const Nvrtc& compiler = nvrtc_for(found.capability);
  found.compile_problem = compiler.problem;
  found.nvrtc = compiler.version();
  return found;
}

int current_device() {
  int device = 0;
  const bool is_usable = driver().problem.empty() && driver().opened_at == fork_depth();
  // Without a context the question is an error, which compute-sanitizer would report.
  Handle context = nullptr;
  const bool has_context = is_usable && driver().current_context(&context) == 0 && context != nullptr;
  return has_context && driver().current_device(&device) == 0 ? device : 0;
}

std::unique_ptr<Backend> make_backend(int device, const BackendOptions& options) {
  const std::string problem = probe_device(device).run_problem;
  if (!problem.empty()) fail("{}", problem);
  return std::make_unique<CudaBackend>(Gpu(device), with_kernel_switch(properties_of(device)), options);
}

std::unique_ptr<Backend> make_offline_backend(const DeviceProperties& properties, const BackendOptions& options) {
  return std::make_unique<CudaBackend>(std::nullopt, properties, options);
}

}  // namespace kiln::cuda
