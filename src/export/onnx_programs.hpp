// Element-wise programs as ONNX nodes.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "export/onnx_text.hpp"
#include "support/numeric.hpp"

namespace kiln::onnx {

/// An 8-bit tensor as TensorRT takes it: the float result of a signed Q/DQ pair with no zero point. `real` holds
/// step * (stored - shift), where the shift is 128 for unsigned integers.
struct Steps {
  std::string real;
  double step = 1;
};

inline double shift_of(DType stored) { return stored == DType::kUInt8 ? 128 : 0; }

struct ProgramInput {
  std::string name;
  DType dtype = DType::kFloat32;
  const Tensor* constant = nullptr;
  std::optional<Steps> steps = {};
};

/// An 8-bit result is written in both forms; the one that nothing reads is dropped.
struct WrittenProgram {
  std::string name;
  std::optional<Steps> steps = {};
};

WrittenProgram write_program(GraphText& text, const Program& program, const std::vector<ProgramInput>& inputs);

}  // namespace kiln::onnx
