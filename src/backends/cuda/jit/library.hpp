#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "backends/cuda/driver/gpu.hpp"
#include "backends/cuda/jit/disk_cache.hpp"

namespace kiln::cuda {

struct CompiledFunction {
  KernelSource source;
  std::string cubin;
  Resource module;
  Handle handle = nullptr;
};

/// Empty if the driver can load the code in `cache`.
std::string why_driver_rejects(const KernelCache& cache);

/// The code and weights of one engine on one GPU, or with no `gpu` only the code.
class Library final : public Device {
 public:
  Library(std::optional<Gpu> gpu, DeviceProperties properties, BackendOptions options);

  const DeviceProperties& properties() const override { return properties_; }
  const Config& config() const override { return options_.config; }
  Function request(KernelSource source) override;
  PackedWeights upload(std::size_t bytes, std::function<Tensor()> pack) override;

  bool has_gpu() const { return gpu_.has_value(); }
  const Gpu& gpu() const;
  const BackendOptions& options() const { return options_; }
  DiskCache& disk() { return disk_; }
  /// Carries out the waiting uploads. They share one block, since the driver would round each up to whole pages.
  void pack_uploads();
  /// Readies every requested function: from the engine, else from the disk, else by compiling it.
  void compile_requests();
  /// Puts the code of the functions that are still held into the engine.
  void save_code();
  const std::vector<WeightBlock>& uploads() const { return uploads_; }
  /// The memory that it takes beyond the uploads' own bytes: what their blocks are rounded up by, and the code.
  std::size_t overhead_bytes() const;

 private:
  void load(CompiledFunction& function) const;

  std::optional<Gpu> gpu_;
  DeviceProperties properties_;
  BackendOptions options_;
  DiskCache disk_;
  std::map<std::string, std::weak_ptr<CompiledFunction>> functions_;
  std::vector<std::pair<std::shared_ptr<WeightBlock>, std::function<Tensor()>>> waiting_;
  std::vector<WeightBlock> uploads_;
  std::size_t padding_bytes_ = 0;
};

}  // namespace kiln::cuda
