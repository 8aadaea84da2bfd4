// What every CPU kernel is made of.
#pragma once

#include <algorithm>
#include <functional>
#include <memory>
#include <string>

#include "backends/backend.hpp"
#include "backends/cpu/machine.hpp"
#include "backends/cpu/thread_pool.hpp"
#include "backends/cpu/weight_arena.hpp"
#include "support/numeric.hpp"

namespace kiln::cpu {

/// Shared by a back end and its kernels, which may outlive it.
struct Device {
  Device(const InstructionSet& chosen, int threads) : set(chosen), routines(*chosen.routines), pool(threads) {}

  /// Into how many tasks work of about this many cycles is worth cutting: a few for each thread, so that they end
  /// together, but none so short that handing it over costs more than it saves.
  Index tasks_for(Index cycles) const {
    const Index threads = pool.threads(), tasks = std::clamp<Index>(cycles / 4000, 1, threads == 1 ? 1 : 8 * threads);
    return tasks < threads ? tasks : tasks / threads * threads;
  }

  /// Calls `work(first, end, thread)` on ranges that together cover `count` items of `cycles` each.
  template <class Work>
  void for_ranges(Index count, Index cycles, const Work& work) {
    const Index tasks = std::min(count, tasks_for(count * cycles));
    pool.run(tasks, [&](Index task, int thread) { work(count * task / tasks, count * (task + 1) / tasks, thread); });
  }

  InstructionSet set;
  const Routines& routines;
  ThreadPool pool;
  /// Whether AMX may take products of floats. It changes their last bits, so an engine keeps this choice.
  bool may_split = false;
};

/// Divides a launch's workspace.
class Workspace {
 public:
  struct Part {
    Index offset = 0, stride = 0;

    template <class T = std::byte>
    T* in(void* workspace, int thread = 0) const {
      return reinterpret_cast<T*>(static_cast<std::byte*>(workspace) + offset + thread * stride);
    }
  };

  explicit Workspace(const Device& device) : threads_(device.pool.threads()) {}
  Part shared(Index bytes) { return reserve(bytes, 1); }
  Part per_thread(Index bytes) { return reserve(bytes, threads_); }
  std::size_t bytes() const { return static_cast<std::size_t>(bytes_); }

 private:
  Part reserve(Index bytes, Index copies) {
    const Part part = {bytes_, round_up(bytes, 128)};
    bytes_ += part.stride * copies;
    return part;
  }

  Index threads_, bytes_ = 0;
};

/// A kernel bound to one set of shapes.
struct Runner {
  std::function<void(const Arguments&)> run;
  std::size_t workspace_bytes = 0;
};

class CpuKernel : public Kernel {
 public:
  explicit CpuKernel(std::shared_ptr<Device> device) : device_(std::move(device)) {}

  std::unique_ptr<Launch> bind(const Arguments& shapes, const Bindings& symbols) const final;
  /// Never called with an empty output.
  virtual Runner plan(const Arguments& shapes, const Bindings& symbols) const = 0;
  /// Whether its inputs and outputs may have any strides on all axes but the last.
  virtual bool takes_windows() const = 0;
  bool follows_buffer_to(const Operand& place) const final { return place.is_dense() || takes_windows(); }
  /// Lets it use paired products, or Winograd for integers, where they suit these shapes. Takes effect with `pack`.
  virtual void allow_shortcuts(const Bindings& /*symbols*/) {}
  /// Packs its weights, before it is bound.
  virtual void pack(WeightArena& /*arena*/, const std::function<void(const Tensor&)>& /*release*/) {}
  Device& device() const { return *device_; }

  bool flushes_denormals = false;

 private:
  std::shared_ptr<Device> device_;
};

using Planner = std::function<Runner(Device& device, const Arguments& shapes, const Bindings& symbols)>;

enum class Windows { kNo, kYes };

/// A step whose kernel has no weights of its own.
Step make_step(const Node& node, const std::shared_ptr<Device>& device, std::string name, std::vector<Operand> inputs,
               std::vector<Operand> outputs, Planner planner, Windows windows = Windows::kNo);

inline Index bytes_of(DType dtype) { return static_cast<Index>(size_of(dtype)); }
inline std::byte* address(const TensorView& view) { return view.as<std::byte>(); }
/// The product of the sizes on axes `first` up to `end`.
Index count_of(const Ints& shape, std::size_t first, std::size_t end);
/// A row-major view without an address.
TensorView dense_view(DType dtype, const Ints& shape);
/// `strided(value)` if its rows are dense, else `dense(value)`.
Operand with_dense_rows(Value value);

}  // namespace kiln::cpu
