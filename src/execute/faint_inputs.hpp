#pragma once

#include <cstdint>
#include <span>

#include "execute/executor.hpp"
#include "plan/compiled.hpp"

namespace kiln {

/// Refuses the inputs of one session that are below the model's `faint_limits`. It reads up to the first element that
/// is not, which is nearly always among the first few.
class FaintInputCheck {
 public:
  void run(const Compiled& compiled, std::span<const Ints> shapes, std::span<const Address> inputs, Queue& queue);

 private:
  /// Reading GPU memory makes the host wait. So that happens until real data has passed, which catches data in small
  /// units, and ever more rarely while there are only zeros.
  std::uint64_t runs_of_zeros_ = 0;
  bool has_passed_ = false;
};

}  // namespace kiln
