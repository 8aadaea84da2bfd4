#include "backends/cuda/driver/queue.hpp"

#include <algorithm>
#include <bit>
#include <cstring>
#include <mutex>
#include <utility>

#include "backends/cuda/driver/graph_sequence.hpp"
#include "backends/cuda/jit/library.hpp"
#include "support/format.hpp"

namespace kiln::cuda {
namespace {

// Small enough that the host's copy of one chunk hides behind the transfer of the one before.
constexpr std::size_t kStagingBytes = std::size_t{1} << 20;

std::uint64_t id_of(const Gpu& gpu, Handle stream) {
  const Gpu::Scope scope(gpu);
  std::uint64_t id = 0;
  check(driver().stream_id(stream, &id), "use the caller's stream");
  return id;
}

}  // namespace

// Results that the caller has let go of. A block is reused only on the stream that it was made for, behind whatever the
// caller enqueued there to read it, so that letting go needs no call into CUDA.
struct StreamQueue::ResultPool {
  static constexpr std::size_t kKept = 32;
  struct Block {
    Resource memory;
    std::size_t bytes;
    std::uint64_t stream;
  };

  /// Exchanges `wanted` for the smallest idle block that will do, if one is less than twice its size.
  bool take(Block& wanted) {
    const std::lock_guard lock(mutex);
    auto best = idle.end();
    for (auto block = idle.begin(); block != idle.end(); ++block) {
      const std::size_t limit = best == idle.end() ? 2 * wanted.bytes : best->bytes;
      if (block->stream == wanted.stream && block->bytes >= wanted.bytes && block->bytes < limit) best = block;
    }
    if (best == idle.end()) return false;
    wanted = std::move(*best);
    idle.erase(best);
    return true;
  }

  void give(const Block& block) {
    const std::lock_guard lock(mutex);
    if (idle.size() == kKept) idle.erase(idle.begin());
    idle.push_back(block);
  }

  /// Whether there was anything to free.
  bool free_idle() {
    const std::lock_guard lock(mutex);
    return !std::exchange(idle, {}).empty();
  }

  std::mutex mutex;
  std::vector<Block> idle;
};

std::function<void(void*)> mark_stream(const Gpu& gpu, Handle stream) {
  const Gpu::Scope scope(gpu);
  const Resource event = gpu.create_event(false);
  check(driver().record_event(event.get(), stream), "record an event");
  return [gpu, event](Handle other) {
    const Gpu::Scope waiting(gpu);
    check(driver().wait_for_event(other, event.get(), 0), "order two streams");
  };
}

bool has_output_elements(const Arguments& arguments) {
  return std::any_of(arguments.outputs.begin(), arguments.outputs.end(),
                     [](const TensorView& view) { return view.size() > 0; });
}

void launch_bytes(Queue& queue, const Function& function, const LaunchShape& shape, const void* parameters,
                  std::size_t size) {
  static_cast<StreamQueue&>(queue).launch(function, shape, parameters, size);
}

StreamQueue::StreamQueue(const Gpu& gpu, const DeviceProperties& properties, bool use_graphs)
    : gpu_(gpu),
      dependent_(properties.capability >= 90),
      use_graphs_(use_graphs),
      own_stream_(gpu.create_stream(true)),
      progress_(gpu.create_event(false)),
      start_(gpu.create_event(true)),
      stop_(gpu.create_event(true)),
      fault_word_(gpu.allocate_pinned(sizeof(std::uint64_t))),
      stream_(own_stream_.get()),
      stream_id_(id_of(gpu, stream_)),
      results_(std::make_shared<ResultPool>()) {
  *fault_word() = 0;
}

std::unique_ptr<Sequence> StreamQueue::record(std::span<Call> calls) {
  return make_graph_sequence(*this, calls, use_graphs_);
}

void StreamQueue::launch(const Function& function, const LaunchShape& shape, const void* parameters, std::size_t size) {
  if (listing_) {
    listing_->calls.push_back({function, shape, std::string(static_cast<const char*>(parameters), size)});
  } else {
    const Gpu::Scope scope(gpu_);
    if (captured_) {
      callers_graph_.keep(stream_, function);
      callers_graph_.keep(stream_, fault_word_);
    }
    launch_on(stream_, *function, shape, parameters, dependent_);
  }
}

void StreamQueue::list(Listing& listing, const std::function<void()>& work) {
  listing_ = &listing;
  try {
    work();
  } catch (...) {
    listing_ = nullptr;
    throw;
  }
  listing_ = nullptr;
}

std::vector<KernelCall> StreamQueue::launches_of(Launch& launch, const Arguments& arguments) {
  Listing listing;
  list(listing, [&] { launch.run(arguments, *this); });
  return std::move(listing.calls);
}

std::optional<std::vector<KernelCall>> StreamQueue::list_device_work(const std::function<void()>& work,
                                                                     const Copier& copier) {
  Listing listing{.copier = &copier};
  list(listing, work);
  return listing.needs_host ? std::nullopt : std::optional(std::move(listing.calls));
}

void StreamQueue::keep_for_capture(const std::shared_ptr<const void>& memory) {
  const Gpu::Scope scope(gpu_);
  callers_graph_.keep(stream_, memory);
}

void StreamQueue::mark_progress() {
  if (stream_ == own_stream_.get() || is_captured()) return;
  check(driver().record_event(progress_.get(), stream_), "record an event");
}

void StreamQueue::use_stream(std::optional<void*> stream) {
  const Handle next = stream.value_or(own_stream_.get());
  const bool was_own = stream_ == own_stream_.get();
  if (was_own && next == stream_) return;
  const Gpu::Scope scope(gpu_);
  if (was_own) check(driver().record_event(progress_.get(), stream_), "record an event");
  const bool captured = is_being_captured(next);
  // A captured run has memory of its own, so it need not wait.
  if (const std::uint64_t id = captured ? stream_id_ : id_of(gpu_, next); id != stream_id_) {
    check(driver().wait_for_event(next, progress_.get(), 0), "change streams");
    stream_id_ = id;
  }
  stream_ = next;
  captured_ = captured;
}

void StreamQueue::with_stream(const std::function<void(void*)>& work) {
  if (listing_) {
    listing_->needs_host = true;  // The tuner ignores that, as it needs no results.
    return;
  }
  const Gpu::Scope scope(gpu_);
  ++custom_launches_;
  work(stream_);
}

void StreamQueue::synchronize() {
  const Gpu::Scope scope(gpu_);
  check(driver().synchronize_stream(stream_), "finish a run");
}

double StreamQueue::time(const std::function<void()>& work) {
  const Gpu::Scope scope(gpu_);
  check(driver().record_event(start_.get(), stream_), "record an event");
  work();
  check(driver().record_event(stop_.get(), stream_), "record an event");
  check(driver().synchronize_event(stop_.get()), "finish a run");
  float milliseconds = 0;
  check(driver().elapsed_time(&milliseconds, start_.get(), stop_.get()), "time a run");
  return milliseconds;
}

void StreamQueue::copy(void* to, Memory to_memory, const void* from, Memory from_memory, std::size_t bytes) {
  if (bytes == 0) return;
  if (listing_ && listing_->copier) {
    if (!to_memory.is_host() && !from_memory.is_host()) return (*listing_->copier)(to, from, bytes);
    listing_->needs_host = true;  // It is still made, since its caller may keep the copy.
  }
  if (to_memory.is_host() && from_memory.is_host()) {
    std::memcpy(to, from, bytes);
    return;
  }
  const Gpu::Scope scope(gpu_);
  if (!to_memory.is_host() && !from_memory.is_host()) {
    check(driver().copy(to, from, bytes, stream_), "copy on the GPU");
  } else if (is_captured()) {
    refuse("a run that copies to or from the host cannot be captured in a CUDA graph; keep its tensors on the GPU");
  } else if (to_memory.is_host()) {
    download(static_cast<std::byte*>(to), static_cast<const std::byte*>(from), bytes);
  } else {
    upload(static_cast<std::byte*>(to), static_cast<const std::byte*>(from), bytes);
  }
  mark_progress();
}

StreamQueue::Staging& StreamQueue::next_staging() {
  Staging& staging = staging_[staging_turn_++ % staging_.size()];
  if (!staging.memory) staging = {gpu_.allocate_pinned(kStagingBytes), gpu_.create_event(false)};
  check(driver().synchronize_event(staging.copied.get()), "finish a copy");
  return staging;
}

void StreamQueue::upload(std::byte* to, const std::byte* from, std::size_t bytes) {
  for (std::size_t at = 0; at < bytes; at += kStagingBytes) {
    const std::size_t size = std::min(kStagingBytes, bytes - at);
    const Staging& staging = next_staging();
    std::memcpy(staging.memory.get(), from + at, size);
    check(driver().copy(to + at, staging.memory.get(), size, stream_), "copy to the GPU");
    check(driver().record_event(staging.copied.get(), stream_), "record an event");
  }
}

void StreamQueue::download(std::byte* to, const std::byte* from, std::size_t bytes) {
  const auto fetch = [&](std::size_t at) -> const Staging* {
    if (at >= bytes) return nullptr;
    const Staging& staging = next_staging();
    check(driver().copy(staging.memory.get(), from + at, std::min(kStagingBytes, bytes - at), stream_),
          "copy from the GPU");
    check(driver().record_event(staging.copied.get(), stream_), "record an event");
    return &staging;
  };
  std::size_t at = 0;
  for (const Staging* current = fetch(0); current; at += kStagingBytes) {
    const Staging* next = fetch(at + kStagingBytes);
    check(driver().synchronize_event(current->copied.get()), "finish a run");
    std::memcpy(to + at, current->memory.get(), std::min(kStagingBytes, bytes - at));
    current = next;
  }
}

std::shared_ptr<void> StreamQueue::allocate_result(std::size_t bytes) {
  const Gpu::Scope scope(gpu_);
  if (captured_) {
    Resource memory = gpu_.allocate(bytes);
    keep_for_capture(memory);
    return memory;
  }
  // Four sizes to a doubling, so that a result that grows slowly seldom needs a new block.
  const std::size_t step = std::max<std::size_t>(std::bit_floor(bytes) / 4, 512);
  ResultPool::Block block{nullptr, (bytes + step - 1) / step * step, stream_id_};
  if (!results_->take(block)) {
    try {
      block.memory = gpu_.allocate(block.bytes);
    } catch (const Error&) {
      if (!results_->free_idle()) throw;
      block.memory = gpu_.allocate(block.bytes);
    }
  }
  return {block.memory.get(), [block, held = std::weak_ptr(results_)](void*) {
            if (const auto pool = held.lock()) pool->give(block);
          }};
}

}  // namespace kiln::cuda
