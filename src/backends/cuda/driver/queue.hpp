#pragma once

#include <array>
#include <memory>
#include <vector>

#include "backends/cuda/driver/callers_graph.hpp"
#include "backends/cuda/driver/kernel_graph.hpp"

namespace kiln::cuda {

/// A Queue on a CUDA stream: its own, or the caller's.
class StreamQueue final : public Queue {
 public:
  StreamQueue(const Gpu& gpu, const DeviceProperties& properties, bool use_graphs);

  std::unique_ptr<Sequence> record(std::span<Call> calls) override;
  void copy(void* to, Memory to_memory, const void* from, Memory from_memory, std::size_t bytes) override;
  void synchronize() override;
  double time(const std::function<void()>& work) override;
  std::shared_ptr<void> allocate_result(std::size_t bytes) override;
  void use_stream(std::optional<void*> stream) override;
  bool is_captured() const override { return captured_; }
  void keep_for_capture(const std::shared_ptr<const void>& memory) override;
  std::uint64_t* fault_word() const override { return static_cast<std::uint64_t*>(fault_word_.get()); }
  void with_stream(const std::function<void(void*)>& work) override;

  const Gpu& gpu() const { return gpu_; }
  Handle stream() const { return stream_; }
  void launch(const Function& function, const LaunchShape& shape, const void* parameters, std::size_t size);
  /// What `launch` would enqueue, with nothing run.
  std::vector<KernelCall> launches_of(Launch& launch, const Arguments& arguments);
  using Copier = std::function<void(void* to, const void* from, std::size_t bytes)>;
  /// The same for any work, with `copier` launching its copies within the GPU. Nothing if it also needs the host.
  std::optional<std::vector<KernelCall>> list_device_work(const std::function<void()>& work, const Copier& copier);
  bool is_listing() const { return listing_ != nullptr; }
  KernelGraph make_graph(std::span<const KernelCall> calls) const { return {gpu_, calls, dependent_}; }
  /// How often the stream was handed to code that is not ours.
  std::size_t custom_launches() const { return custom_launches_; }
  /// Call after enqueueing: the caller's stream may be gone by the time that another must wait for it.
  void mark_progress();

 private:
  struct Staging {
    Resource memory, copied;
  };
  struct ResultPool;
  struct Listing {
    std::vector<KernelCall> calls = {};
    const Copier* copier = nullptr;
    bool needs_host = false;
  };

  void list(Listing& listing, const std::function<void()>& work);
  Staging& next_staging();
  void upload(std::byte* to, const std::byte* from, std::size_t bytes);
  void download(std::byte* to, const std::byte* from, std::size_t bytes);

  Gpu gpu_;
  bool dependent_, use_graphs_;
  Resource own_stream_, progress_, start_, stop_, fault_word_;
  Handle stream_;
  /// Of the last stream that really ran work. A handle will not do: `cudaStreamPerThread` is another stream in each
  /// thread, and a new stream may get the handle of one that was destroyed while it was busy.
  std::uint64_t stream_id_;
  bool captured_ = false;
  CallersGraph callers_graph_;
  Listing* listing_ = nullptr;
  std::array<Staging, 4> staging_;
  std::size_t staging_turn_ = 0, custom_launches_ = 0;
  std::shared_ptr<ResultPool> results_;
};

/// See `Engine::mark`.
std::function<void(void*)> mark_stream(const Gpu& gpu, Handle stream);
bool has_output_elements(const Arguments& arguments);

}  // namespace kiln::cuda
