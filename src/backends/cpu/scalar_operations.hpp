// The rarer instructions of element-wise programs, one element at a time. Each is null where there is none.
#pragma once

#include "backends/cpu/simd/routines.hpp"
#include "ir/program.hpp"

namespace kiln::cpu {

/// The type in which a program's registers hold `dtype`: float32, int32 or int64.
DType lane_type(DType dtype);
bool has_lane_type(DType dtype);

Operation scalar_unary(UnaryFn fn);
Operation scalar_binary(BinaryFn fn, DType lanes);
Operation scalar_where64();
/// Converts as a Cast does, between lane types, or between a stored type and its lanes.
Operation conversion(const Routines& routines, DType from, DType to);
/// Rounds float32 lanes to the values of a 16-bit float.
Operation rounding_to(DType half, bool reports_overflow);

}  // namespace kiln::cpu
