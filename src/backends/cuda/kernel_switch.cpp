#include "backends/cuda/kernel_switch.hpp"

#include <algorithm>
#include <cstdlib>

#include "support/format.hpp"

namespace kiln::cuda {
namespace {

struct OlderGpu {
  std::string_view architecture;
  int capability, shared_per_block, shared_per_sm;
};

constexpr std::array<OlderGpu, 3> kOlderGpus{
    {{"sm_75", 75, 64 << 10, 64 << 10}, {"sm_80", 80, 163 << 10, 164 << 10}, {"sm_86", 86, 99 << 10, 100 << 10}}};

}  // namespace

DeviceProperties with_kernel_switch(DeviceProperties gpu) {
  const char* value = std::getenv("KILN_CUDA_KERNELS");
  const std::string_view name = value && *value ? value : "best";
  gpu.always_fuses = name == "fused";
  gpu.portable = name != "best" && !gpu.always_fuses;
  if (!gpu.portable || name == "portable") return gpu;

  const auto* older = std::ranges::find(kOlderGpus, name, &OlderGpu::architecture);
  if (older == kOlderGpus.end()) {
    refuse("KILN_CUDA_KERNELS is '{}', and must be 'best', 'fused', 'portable', 'sm_75', 'sm_80' or 'sm_86'",
           printable(name));
  }
  if (older->capability > gpu.capability || older->shared_per_block > gpu.shared_per_block) {
    refuse("KILN_CUDA_KERNELS is '{}', which needs instructions or shared memory that {} ({}) lacks", name, gpu.name,
           gpu.architecture());
  }
  gpu.name += format(" as {}", name);  // Engines and timings are kept by this name.
  gpu.real_capability = gpu.capability;
  gpu.capability = older->capability;
  gpu.shared_per_block = older->shared_per_block;
  gpu.shared_per_sm = older->shared_per_sm;
  return gpu;
}

}  // namespace kiln::cuda
