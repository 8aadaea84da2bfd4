#pragma once

#include <map>

#include "plan/compiled.hpp"

namespace kiln {

/// The best speeds of an engine's device, as this library's own kernels reach them. Each is measured when first needed.
class Roofline {
 public:
  explicit Roofline(const Compiled& compiled) : compiled_(compiled) {}

  double milliseconds_to_move(double bytes);
  double milliseconds_to_multiply(double operations, DType dtype);

 private:
  double time(Graph graph) const;

  const Compiled& compiled_;
  double bytes_per_ms_ = 0;
  std::map<DType, double> operations_per_ms_;
};

}  // namespace kiln
