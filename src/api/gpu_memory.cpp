#include <mutex>

#include "backends/cuda/cuda.hpp"
#include "kiln/device.hpp"
#include "plan/devices.hpp"
#include "support/format.hpp"

namespace kiln {

struct GpuMemory::Impl {
  explicit Impl(int device)
      : devices(format("cuda:{}", device), {.loading = true}), queue(devices[Place::kDevice].create_queue()) {
    queue->use_stream(nullptr);
  }

  Devices devices;
  std::unique_ptr<Queue> queue;
  std::mutex mutex;
};

int GpuMemory::device_count() {
  int count = 0;
  while (cuda::probe(count).run_problem.empty()) ++count;
  return count;
}

GpuMemory::GpuMemory(int device) : impl_(std::make_shared<Impl>(device)) {}

std::shared_ptr<void> GpuMemory::allocate(std::size_t bytes) const {
  const std::lock_guard lock(impl_->mutex);
  return impl_->queue->allocate_result(bytes);
}

void GpuMemory::copy(void* to, Memory to_memory, const void* from, Memory from_memory, std::size_t bytes) const {
  const std::lock_guard lock(impl_->mutex);
  impl_->queue->copy(to, to_memory, from, from_memory, bytes);
}

}  // namespace kiln
