// Programs as CUDA source. The generated text needs device/faults.cuh, and holds no name from a model.
#pragma once

#include <span>
#include <string>
#include <string_view>

#include "ir/program.hpp"

namespace kiln::cuda {

/// Whether every kernel takes this element type: all but the 4-bit types and the 8-bit floats.
bool has_device_type(DType dtype);
/// Whether every instruction's type is one of those, or FP8.
bool has_device_types(const Program& program);
/// Its name in scalar.cuh: "f16", "i32", "bool".
std::string_view device_type(DType dtype);

/// Defines `Wide<R> name(Faults& faults, Wide<T0> x0, Wide<T1> x1, ...)`, where `inputs` are the stored types T and R
/// is the program's result type. A last rounding to a narrow float is left to `store`, which does two at once.
std::string device_function(std::string_view name, const Program& program, std::span<const DType> inputs);

}  // namespace kiln::cuda
