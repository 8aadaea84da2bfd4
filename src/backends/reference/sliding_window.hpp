#pragma once

#include <vector>

#include "backends/reference/kernels.hpp"

namespace kiln::reference {

/// Which input pixels lie under a window, for each pixel of a channels-last result.
class SlidingWindow {
 public:
  static constexpr std::int64_t kPadding = -1;
  /// Past even the padding.
  static constexpr std::int64_t kOverhang = -2;

  SlidingWindow(const Window& window, const Ints& kernel, bool transposed, const Invocation& call);

  /// For each tap in row-major order, the input pixel that result pixel `pixel` takes. Pixels count on through the
  /// batch.
  void find_taps(std::int64_t pixel, Ints& taps) const;

 private:
  struct Axis {
    std::int64_t in, out, kernel;
    Ints sources;  ///< [out, kernel]
  };
  std::vector<Axis> axes_;
  std::int64_t pixels_per_image_ = 1;
};

}  // namespace kiln::reference
