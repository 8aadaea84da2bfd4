// Runs a plan, for one context.
#pragma once

#include <memory>
#include <span>
#include <unordered_map>
#include <vector>

#include "execute/bound_shapes.hpp"

namespace kiln {

/// Row-major elements, whose shape is known from elsewhere.
struct Address {
  void* data = nullptr;
  Memory memory = {};
};

/// A context's queue for each place.
class Queues {
 public:
  explicit Queues(const Devices& devices);

  const Backend& backend(Place place) const { return (*devices_)[place]; }
  Queue& operator[](Place place) const { return place == Place::kDevice ? *device_ : *fallback_; }
  Memory device_memory() const { return device_memory_; }
  void copy(Address to, Address from, std::size_t bytes) const {
    device_->copy(to.data, to.memory, from.data, from.memory, bytes);
  }
  Address reserve(Block& block, std::size_t bytes, Memory memory) const;
  const Config& config() const { return devices_->options().config; }

 private:
  const Devices* devices_;
  Memory device_memory_;
  std::unique_ptr<Queue> device_, fallback_;
};

/// Where the outputs of a run go.
class OutputSink {
 public:
  virtual ~OutputSink() = default;
  /// Called once for each output. A null address says that it is not wanted.
  virtual Address reserve(std::size_t index, const Ints& shape, std::size_t bytes) = 0;
  /// Takes the place of `reserve` for an output whose address does not depend on its shape, which saves working that
  /// out.
  virtual std::optional<Address> fixed_address(std::size_t /*index*/) { return std::nullopt; }
  /// In a run of one layer at a time, called while a step's results are still in place.
  virtual void after_step(const Call& /*call*/, Queue& /*queue*/) {}
};

/// What the keys of a context's random ops follow from.
struct Seeds {
  std::uint64_t repeatable = 0, others = 0;
};

class Executor {
 public:
  /// One for a captured run can upload nothing, so it shares the random generators of its `twin`.
  Executor(const Plan& plan, const Queues& queues, const Seeds& seeds, const Executor* twin = nullptr);

  /// The sizes of the next runs: those of the inputs, and those that the graph sees from outside. Checks the guards.
  void set_symbols(const Bindings& symbols);
  /// With `times`, runs one layer at a time and appends the milliseconds of each.
  void run(std::span<const Address> inputs, OutputSink& sink, std::vector<double>* times = nullptr);
  const Bindings& symbols() const { return symbols_; }

 private:
  friend class ControlFlow;
  friend class SizingNode;

  /// A value that outlives a segment, on the host ([0]), on the GPU ([1]), or both.
  struct Slot {
    std::size_t bytes = 0;
    void* data[2] = {};
    Block storage[2];
    std::vector<std::size_t> outputs;  ///< Those of the graph that it holds.
  };
  struct Output {
    Ints shape;
    Address address;
    bool reserved = false;
  };
  struct SegmentState {
    BoundShapes bound;
    std::vector<std::unique_ptr<Executor>> inner;
    std::vector<Block> blocks;
    std::unique_ptr<Steering> steering;  ///< Null once the host has to steer.
  };

  void start_generator(Value state, const Seeds& seeds);
  void run_steps(const PlanSegment& segment, SegmentState& state, std::vector<double>* times);
  /// The elements of `value` in `memory`, where they are copied if need be.
  Address fetch(Value value, Memory memory);
  /// Room for the elements of `value`: the caller's own buffer if it is an output and that will do.
  Address make_room(Value value, std::size_t bytes, Memory memory);
  Address reserve_output(std::size_t index);
  Slot& slot_of(Value value);
  bool is_usable(Address address) const;

  const Plan& plan_;
  const Queues& queues_;
  Bindings symbols_;
  std::unordered_map<Value, Slot> slots_;
  std::vector<SegmentState> states_;
  std::vector<Output> outputs_;
  std::vector<Value> output_buffers_;
  Block arenas_[2];
  OutputSink* sink_ = nullptr;
  const std::int64_t* skipped_rows_ = nullptr;  ///< On the device. Once it is set, it stays where it is.
  bool in_last_steps_ = false;
};

}  // namespace kiln
