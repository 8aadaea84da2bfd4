// A Program, translated to operations on blocks of a few hundred elements. Interpreting a whole block at a time
// hides the cost of dispatch, and the blocks never leave the first-level cache.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "backends/cpu/simd/routines.hpp"
#include "ir/program.hpp"

namespace kiln::cpu {

struct Microcode {
  static constexpr std::size_t kMaxValues = 384;

  /// One value: an input, a constant, or the result of an operation on earlier values. The last one is the result.
  struct Line {
    enum class Kind { kOperation, kInput, kConstant } kind = Kind::kOperation;
    Operation operation = nullptr;  ///< For an input, what brings it to its lanes.
    int a = 0, b = 0, c = 0;        ///< For an input or a constant, `a` is its index.
    int lane_bytes = 4;
    int block = 0;          ///< The register that holds it.
    bool converts = false;  ///< An input that is stored in another type than its lanes'.
  };
  struct alignas(4 * kMaxLanes) Constant {
    std::int32_t words[kMaxLanes];
  };

  std::vector<Line> lines;
  std::vector<Constant> constants;
  int registers = 1, widest_lane = 4;
  Operation store = nullptr, splat = nullptr;
  bool store_converts = false;

  /// Whether it only moves an input, bit for bit.
  bool is_copy() const {
    return lines.size() == 1 && lines[0].kind == Line::Kind::kInput && !lines[0].converts && !store_converts;
  }
};

/// Empty if the program uses a type or an instruction that has no operation here.
std::optional<Microcode> translate(const Routines& routines, const Program& program, std::span<const DType> inputs,
                                   DType output);

/// Whether some values of its inputs would make it refuse to run.
bool may_fault(const Program& program);

/// For each instruction, how many operands of later ones read it.
std::vector<int> use_counts(const Program& program);

}  // namespace kiln::cpu
