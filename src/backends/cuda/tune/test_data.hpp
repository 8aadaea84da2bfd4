// The operands on which the tuner checks a kernel.
#pragma once

#include <map>
#include <optional>
#include <unordered_map>

#include "backends/cuda/driver/queue.hpp"

namespace kiln::cuda {

/// Device memory that repeats a short run of random elements, so that the host knows any of them without a copy.
class RandomMemory {
 public:
  struct Pattern {
    Tensor period;
    Resource memory;
    std::size_t bytes = 0;
  };

  explicit RandomMemory(StreamQueue& queue) : queue_(queue) {}

  StreamQueue& queue() const { return queue_; }
  Pattern at_least(DType dtype, std::size_t bytes);
  /// New memory, with `period` repeated.
  Resource filled(std::size_t bytes, const Tensor& period) const;

 private:
  StreamQueue& queue_;
  std::map<DType, Pattern> patterns_;
};

/// The inputs of one step, on the device and for the host: its real constants, and random elements for the rest.
class TestData {
 public:
  TestData(const Step& step, const Bindings& symbols, RandomMemory& memory);

  void* address(Value buffer) const { return buffers_.at(buffer).address; }
  /// Nothing for a value that is neither an input of the step nor a constant.
  std::optional<Tensor> elements(Value value, const Ints& offsets) const;
  /// False if the step reads both a tensor and a copy of it, which have different random elements here.
  bool is_consistent() const;

 private:
  struct Buffer {
    Resource memory;
    void* address = nullptr;
    Tensor period = {};
    std::int64_t phase = 0;
  };

  std::unordered_map<Value, Buffer> buffers_;
};

/// The next of a fixed sequence of 31-bit numbers.
std::uint64_t next_random(std::uint64_t& state);

}  // namespace kiln::cuda
