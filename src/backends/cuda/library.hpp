#pragma once

#include <map>
#include <optional>
#include <string>

#include "backends/cuda/disk_cache.hpp"
#include "backends/cuda/gpu.hpp"

namespace kiln::cuda {

struct CompiledFunction {
  KernelSource source;
  std::string cubin;
  Resource module;
  Handle handle = nullptr;
};

constexpr std::int64_t kUploadAlignment = 1024;

/// The code and weights of one engine on one GPU, or with no `gpu` only the code.
class Library final : public Device {
 public:
  Library(std::optional<Gpu> gpu, DeviceProperties properties, BackendOptions options);

  const DeviceProperties& properties() const override { return properties_; }
  const Config& config() const override { return options_.config; }
  Function request(KernelSource source) override;
  std::shared_ptr<void> upload(const void* data, std::size_t bytes) override;

  /// The next uploads, of `bytes` in all when each is aligned, share one block: the driver rounds a block up to 2 MiB.
  void reserve(std::size_t bytes);

  bool has_gpu() const { return gpu_.has_value(); }
  const Gpu& gpu() const;
  const BackendOptions& options() const { return options_; }
  DiskCache& disk() { return disk_; }
  /// Readies every requested function: from the engine, else from the disk, else by compiling it.
  void compile_requests();
  /// Puts the code of the functions that are still held into the engine.
  void save_code();
  /// The uploads that are still held.
  std::vector<WeightBlock> uploads() const;

 private:
  void load(CompiledFunction& function) const;

  std::optional<Gpu> gpu_;
  DeviceProperties properties_;
  BackendOptions options_;
  DiskCache disk_;
  std::map<std::string, std::weak_ptr<CompiledFunction>> functions_;
  Resource upload_stream_, reserved_;
  std::size_t reserved_bytes_ = 0;
  std::vector<std::pair<std::weak_ptr<void>, std::size_t>> uploads_;
};

}  // namespace kiln::cuda
