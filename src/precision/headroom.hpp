// How far fresh samples may reach beyond those that calibration saw.
#pragma once

#include <cstdint>
#include <vector>

#include "kiln/tensor.hpp"

namespace kiln {

/// One fresh sample in n exceeds the largest of n. In a small tensor, clipping that sample costs far more than all the
/// rounding, and no held-out set of a usual size shows it.
class Headroom {
 public:
  /// A float32 tensor that holds this many samples.
  void observe(const Tensor& tensor, std::int64_t samples);
  /// The factor on the tensor's range that makes the expected error of clipping small beside that of rounding.
  double factor() const;

 private:
  std::vector<double> largest_;  ///< The peaks of the samples that have the largest, in falling order.
  double elements_ = 0;
};

}  // namespace kiln
