#include "backends/cuda/driver/gpu.hpp"

#include <algorithm>

#include "support/format.hpp"

namespace kiln::cuda {
namespace {

constexpr int kRelaxedCaptureMode = 2;
constexpr Status kOutOfMemory = 2;

int device_handle(int ordinal) {
  int device = 0;
  check(driver().device_at(&device, ordinal), "find the GPU");
  return device;
}

}  // namespace

std::string DeviceProperties::architecture() const {
  return format("sm_{}{}", compile_target(), compile_target() == 90 ? "a" : "");
}

DeviceProperties properties_of(int ordinal) {
  enum { kSmCount = 16, kMajor = 75, kMinor = 76, kSharedPerSm = 81, kSharedPerBlock = 97 };
  const int device = device_handle(ordinal);
  const auto attribute = [&](int which) {
    int value = 0;
    check(driver().device_attribute(&value, which, device), "read the GPU's properties");
    return value;
  };
  char name[256] = {};
  check(driver().device_name(name, sizeof name - 1, device), "read the GPU's name");
  return {name, attribute(kMajor) * 10 + attribute(kMinor), attribute(kSmCount), attribute(kSharedPerBlock),
          attribute(kSharedPerSm)};
}

// The driver hands out pages of 2 MiB. Only small blocks share one.
std::size_t footprint_of(std::span<const std::size_t> blocks) {
  constexpr std::size_t kPage = 2 << 20, kUnit = 512;
  std::size_t pages = 0, room = 0;
  for (const std::size_t bytes : blocks) {
    const std::size_t taken = (bytes + kUnit - 1) / kUnit * kUnit;
    if (taken > kPage / 2) {
      pages += (taken + kPage - 1) / kPage;
    } else if (taken > room) {
      ++pages;
      room = kPage - taken;
    } else {
      room -= taken;
    }
  }
  return pages * kPage;
}

Gpu::Gpu(int ordinal) : ordinal_(ordinal) {
  const int device = device_handle(ordinal);
  int current = -1;
  check(driver().current_context(&context_), "read the current context");
  if (context_ && driver().current_device(&current) == 0 && current == device) return;
  // Kept for the life of the process, as CUDA's own runtime keeps it: making it again takes a large part of a second.
  check(driver().retain_primary_context(&context_, device), "create a context");
}

// The relaxed mode lets this thread allocate and instantiate graphs while the caller captures a stream of its own.
Gpu::Scope::Scope(const Gpu& gpu) : capture_mode_(kRelaxedCaptureMode) {
  check_not_forked();
  Handle current = nullptr;
  check(driver().current_context(&current), "read the current context");
  pushed_ = current != gpu.context_;
  if (pushed_) check(driver().push_context(gpu.context_), "enter the engine's context");
  driver().exchange_capture_mode(&capture_mode_);
}

Gpu::Scope::~Scope() {
  driver().exchange_capture_mode(&capture_mode_);
  Handle left = nullptr;
  if (pushed_) driver().pop_context(&left);
}

Resource Gpu::own(Handle handle, Status (*destroy)(Handle)) const {
  return {handle, [gpu = *this, destroy](Handle owned) {
            try {
              const Scope scope(gpu);
              destroy(owned);
            } catch (const Error&) {
              // The context is gone, as at the end of the process, and took the object with it.
            }
          }};
}

Resource Gpu::allocate(std::size_t bytes) const {
  const Scope scope(*this);
  void* memory = nullptr;
  const Status status = driver().allocate(&memory, std::max<std::size_t>(bytes, 1));
  if (std::size_t available = 0, total = 0; status == kOutOfMemory && driver().memory_info(&available, &total) == 0) {
    fail("cuda:{} is out of memory: {} more is needed, and {} of {} is free", ordinal_, format_bytes(bytes),
         format_bytes(available), format_bytes(total));
  }
  check(status, "allocate memory");
  return own(memory, driver().free);
}

Resource Gpu::allocate_pinned(std::size_t bytes) const {
  const Scope scope(*this);
  void* memory = nullptr;
  check(driver().allocate_pinned(&memory, bytes, 0), format("allocate {} of pinned host memory", format_bytes(bytes)));
  return own(memory, driver().free_pinned);
}

Resource Gpu::create_stream(bool blocking) const {
  const Scope scope(*this);
  Handle stream = nullptr;
  check(driver().create_stream(&stream, blocking ? 0 : 1), "create a stream");
  return own(stream, driver().destroy_stream);
}

Resource Gpu::create_event(bool timed) const {
  const Scope scope(*this);
  Handle event = nullptr;
  check(driver().create_event(&event, timed ? 0 : 2), "create an event");
  return own(event, driver().destroy_event);
}

}  // namespace kiln::cuda
