#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "backends/cuda/device.hpp"
#include "backends/cuda/driver/driver.hpp"

namespace kiln::cuda {

/// Owns a driver object or a block of memory. It may outlive everything else of the back end.
using Resource = std::shared_ptr<void>;

/// One GPU in one CUDA context: the caller's current one if it is on this GPU, else the primary. Cheap to copy.
class Gpu {
 public:
  explicit Gpu(int ordinal);

  /// Makes the context current in this thread while it lives, and then restores the caller's.
  class Scope {
   public:
    explicit Scope(const Gpu& gpu);
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

   private:
    bool pushed_ = false;
    int capture_mode_;
  };

  int ordinal() const { return ordinal_; }
  Resource own(Handle handle, Status (*destroy)(Handle)) const;
  Resource allocate(std::size_t bytes) const;
  Resource allocate_pinned(std::size_t bytes) const;
  /// A `blocking` stream keeps in order with CUDA's default stream.
  Resource create_stream(bool blocking) const;
  Resource create_event(bool timed) const;

 private:
  int ordinal_;
  Handle context_ = nullptr;
};

/// The most memory that blocks of these sizes take from a GPU.
std::size_t footprint_of(std::span<const std::size_t> blocks);

/// Needs a working driver, but no context.
DeviceProperties properties_of(int ordinal);

}  // namespace kiln::cuda
