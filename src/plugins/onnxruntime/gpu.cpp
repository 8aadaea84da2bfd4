#include "plugins/onnxruntime/gpu.hpp"

#include <algorithm>

#include "plugins/onnxruntime/values.hpp"

namespace kiln::ort {
namespace {

bool is_on_host(const OrtMemoryDevice* device) {
  return Ort::GetEpApi().MemoryDevice_GetDeviceType(device) == OrtMemoryInfoDeviceType_CPU;
}

}  // namespace

void require_no_stream(const void* stream) {
  if (stream) throw ValueError("Tensorkiln cannot share a GPU's tensors with another provider: use only one of them");
}

// "Cuda" and NVIDIA's vendor number are how ONNX Runtime and its callers name this memory, whoever allocates it.
GpuAllocator::GpuAllocator(int device)
    : OrtAllocator{.version = kAbiVersion},
      device_(device),
      info_("Cuda", OrtMemoryInfoDeviceType_GPU, kNvidia, device, OrtDeviceMemoryType_DEFAULT, 0, OrtDeviceAllocator) {
  Alloc =
      Reserve = [](OrtAllocator* self, std::size_t bytes) { return static_cast<GpuAllocator*>(self)->allocate(bytes); };
  Free = [](OrtAllocator* self, void* block) { static_cast<GpuAllocator*>(self)->release(block); };
  Info = [](const OrtAllocator* self) { return static_cast<const GpuAllocator*>(self)->info(); };
}

const GpuMemory& GpuAllocator::memory() {
  const std::lock_guard lock(mutex_);
  return memory_ ? *memory_ : memory_.emplace(device_);
}

void* GpuAllocator::allocate(std::size_t bytes) noexcept {
  try {
    const std::shared_ptr<void> block = memory().allocate(std::max<std::size_t>(bytes, 1));
    const std::lock_guard lock(mutex_);
    return blocks_.emplace(block.get(), block).first->first;
  } catch (const std::exception&) {
    return nullptr;
  }
}

void GpuAllocator::release(void* block) noexcept {
  const std::lock_guard lock(mutex_);
  blocks_.erase(block);
}

Gpus::Gpus() : OrtDataTransferImpl{.ort_version_supported = kAbiVersion} {
  const bool host_has_cuda = std::ranges::count(Ort::GetAvailableProviders(), "CUDAExecutionProvider") > 0;
  for (int device = 0, found = host_has_cuda ? 0 : GpuMemory::device_count(); device < found; ++device) {
    allocators_.push_back(std::make_unique<GpuAllocator>(device));
  }
  Release = [](OrtDataTransferImpl*) noexcept {};  // The factory owns it.
  CanCopy = [](const OrtDataTransferImpl* self, const OrtMemoryDevice* from, const OrtMemoryDevice* to) noexcept {
    const auto* gpus = static_cast<const Gpus*>(self);
    return gpus->is_ours(from) ? gpus->is_ours(to) || is_on_host(to) : gpus->is_ours(to) && is_on_host(from);
  };
  CopyTensors = [](OrtDataTransferImpl* self, const OrtValue** sources, OrtValue** targets, OrtSyncStream** streams,
                   std::size_t count) noexcept {
    return status_of([&] {
      for (std::size_t i = 0; i < count; ++i) {
        require_no_stream(streams ? streams[i] : nullptr);
        const Ort::ConstValue from(sources[i]);
        Ort::UnownedValue to(targets[i]);
        static_cast<const Gpus*>(self)->copy(to.GetTensorMutableRawData(), memory_of(to), from.GetTensorRawData(),
                                             memory_of(from), from.GetTensorSizeInBytes());
      }
    });
  };
}

bool Gpus::is_ours(const OrtMemoryDevice* device) const {
  const OrtEpApi& api = Ort::GetEpApi();
  return api.MemoryDevice_GetDeviceType(device) == OrtMemoryInfoDeviceType_GPU &&
         api.MemoryDevice_GetVendorId(device) == kNvidia && api.MemoryDevice_GetDeviceId(device) < allocators_.size();
}

void Gpus::copy(void* to, Memory to_memory, const void* from, Memory from_memory, std::size_t bytes) const {
  if (!to_memory.is_host() && !from_memory.is_host() && to_memory != from_memory) {
    const Tensor between(DType::kUInt8, {static_cast<std::int64_t>(bytes)});
    copy(between.data(), Memory::host(), from, from_memory, bytes);
    return copy(to, to_memory, between.data(), Memory::host(), bytes);
  }
  const int device = std::max(to_memory.cuda_device, from_memory.cuda_device);
  (*this)[device].memory().copy(to, to_memory, from, from_memory, bytes);
}

}  // namespace kiln::ort
