// What a CUDA kernel's host code needs: the device's properties, compiled functions, weights and launches.
#pragma once

#include <array>
#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "backends/backend.hpp"

namespace kiln::cuda {

struct DeviceProperties {
  std::string name;
  int capability = 0;  ///< 80 for sm_80.
  int sm_count = 0;
  int shared_per_block = 0, shared_per_sm = 0;  ///< Bytes. Each resident block takes 1 KiB beyond its own.
  bool portable = false;                        ///< Whether to keep to the kernels that every GPU can run.
  bool always_fuses = false;  ///< Whether a region that could be raced takes its most fused route, for tests.
  /// Set while a newer GPU imitates the one that `capability` and the sizes of shared memory describe.
  std::optional<int> real_capability;

  int compile_target() const { return real_capability.value_or(capability); }
  bool has_async_copies() const { return capability >= 80; }
  bool has_tf32() const { return capability >= 80; }
  /// A cluster lies within one group of SMs, which leaves some of each group over.
  int sms_for_clusters_of(int blocks) const { return blocks > 2 ? sm_count * 10 / 11 : sm_count; }
  bool has_fp8() const { return capability >= 90; }
  bool uses_warpgroups() const { return capability == 90 && !portable; }
  /// The compile target's name: "sm_80", or "sm_90a"
  std::string architecture() const;
};

/// One kernel to compile. `text` may include any .cuh file of this back end by its path below src/backends/cuda.
struct KernelSource {
  std::string entry;  ///< An `extern "C" __global__` function with one parameter, a struct passed by value.
  std::string text;
};

struct CompiledFunction;
using Function = std::shared_ptr<const CompiledFunction>;
using PackedWeights = std::shared_ptr<const WeightBlock>;

/// One GPU, as one engine sees it. A kernel may keep a reference to it until the back end's `finish` returns.
class Device {
 public:
  virtual ~Device() = default;
  virtual const DeviceProperties& properties() const = 0;
  virtual const Config& config() const = 0;
  /// Returns at once. Every request is compiled, in parallel, before the first `bind`; equal sources are shared. The
  /// engine stores the code of the functions that are still held when the build ends.
  virtual Function request(KernelSource source) = 0;
  /// Returns at once. Before the first `bind`, `pack` is called for that many bytes, and the result's memory holds
  /// them, aligned to 256 bytes.
  virtual PackedWeights upload(std::size_t bytes, std::function<Tensor()> pack) = 0;
};

/// One region on its way to kernels.
struct RegionJob {
  const Region& region;
  const Lowering& lowering;
  Device& device;
};

struct LaunchShape {
  std::array<unsigned, 3> grid = {1, 1, 1}, block = {1, 1, 1};
  unsigned shared_bytes = 0;  ///< Dynamic shared memory, up to the device's limit.
  unsigned cluster = 1;       ///< Blocks along x.
  bool cooperative = false;   ///< Whether its blocks wait for each other, and so must all run at once.

  bool operator==(const LaunchShape&) const = default;
};

/// The only device work that a Launch may do. Which functions it launches, and in what shapes, must not depend on
/// addresses: a recorded graph only has its parameters patched. From sm_90 on a kernel may start before the one ahead
/// of it ends; see `wait_for_previous_kernel`.
void launch_bytes(Queue& queue, const Function& function, const LaunchShape& shape, const void* parameters,
                  std::size_t size);

template <class Parameters>
void launch(Queue& queue, const Function& function, const LaunchShape& shape, const Parameters& parameters) {
  launch_bytes(queue, function, shape, &parameters, sizeof parameters);
}

}  // namespace kiln::cuda
