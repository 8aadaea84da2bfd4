// A GPU's memory as ONNX Runtime allocates and copies it, so that tensors can stay there between sessions and nodes.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "kiln/device.hpp"
#include "plugins/onnxruntime/api.hpp"

namespace kiln::ort {

inline constexpr std::uint32_t kNvidia = 0x10DE;

class GpuAllocator final : public OrtAllocator {
 public:
  explicit GpuAllocator(int device);

  const OrtMemoryInfo* info() const { return info_; }
  /// Made on first use, since it creates a CUDA context.
  const GpuMemory& memory();

 private:
  void* allocate(std::size_t bytes) noexcept;
  void release(void* block) noexcept;

  int device_;
  Ort::MemoryInfo info_;
  std::mutex mutex_;
  std::optional<GpuMemory> memory_;
  std::map<void*, std::shared_ptr<void>> blocks_;
};

/// Refuses a run in which another provider has work in flight on a stream, since ours is not ordered behind it.
void require_no_stream(const void* stream);

/// Every GPU that can run engines, and the copies to, from and between them. There are none for a host with a CUDA
/// provider of its own, which would use this memory in its own streams.
class Gpus final : public OrtDataTransferImpl {
 public:
  Gpus();

  int count() const { return static_cast<int>(allocators_.size()); }
  GpuAllocator& operator[](int device) const { return *allocators_.at(device); }
  void copy(void* to, Memory to_memory, const void* from, Memory from_memory, std::size_t bytes) const;

 private:
  bool is_ours(const OrtMemoryDevice* device) const;

  std::vector<std::unique_ptr<GpuAllocator>> allocators_;
};

}  // namespace kiln::ort
