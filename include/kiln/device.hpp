// A GPU's memory, for a program that keeps tensors there and does not link CUDA itself.
#pragma once

#include <cstddef>
#include <memory>

#include "kiln/tensor.hpp"

namespace kiln {

/// Everything is ordered in CUDA's default stream. Copies share the GPU's context, and many threads may use one.
class GpuMemory {
 public:
  /// How many GPUs can run engines, counting from cuda:0. It creates no CUDA context.
  static int device_count();

  explicit GpuMemory(int device);

  /// The block goes back to a pool when its last owner lets go.
  std::shared_ptr<void> allocate(std::size_t bytes) const;
  /// Between the host and this GPU, or within it. Host memory is free to change, or holds its bytes, on return.
  void copy(void* to, Memory to_memory, const void* from, Memory from_memory, std::size_t bytes) const;

 private:
  struct Impl;
  std::shared_ptr<Impl> impl_;
};

}  // namespace kiln
