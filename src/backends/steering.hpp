// Control flow that a device steers by itself, from conditions in its own memory, so that the host need not wait for
// them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

namespace kiln {

/// A loop's progress, in the device's memory. Its body reads the first two and writes the last.
struct LoopCounter {
  alignas(16) std::int64_t iteration = 0;
  alignas(16) bool going = true;
  alignas(16) bool goes_on = false;
};

/// For one If or Loop in one queue. A `Work` enqueues there as usual, but is only listed. The calls that take one
/// return false, with none of its kernels run, if it needs the host.
class Steering {
 public:
  using Work = std::function<void()>;

  virtual ~Steering() = default;
  virtual bool branch(const bool* condition, const Work& if_true, const Work& if_false) = 0;
  /// Repeats `body` while the counter is going and its iteration is below `end`.
  virtual bool repeat(LoopCounter* counter, std::int64_t end, const Work& body) = 0;
  /// Within a body: copies `bytes` to the row of `rows` that the iteration numbers.
  virtual void copy_to_row(void* rows, const LoopCounter* counter, const void* from, std::size_t bytes) = 0;
};

}  // namespace kiln
