// What can go wrong inside a kernel, given data that no check of shapes could refuse.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "ir/graph.hpp"
#include "kiln/config.hpp"

namespace kiln {

/// The GPU's kernels know these by their numbers: see cuda/device/faults.cuh.
enum class Fault : std::uint8_t {
  kOverflow = 1,    ///< A finite value became infinite as it was rounded to 16 bits.
  kIndex = 2,       ///< An index is out of range.
  kDivision = 3,    ///< An integer is divided by zero.
  kSpreadNan = 4,   ///< A NaN or an infinity met a kernel's padded weights, or another sequence's packed tokens.
  kRoundedNan = 5,  ///< A NaN was to be rounded to an integer.
  kFaintInput = 6,  ///< An input is below one of the model's faint limits. It comes from no step.
};

constexpr std::string_view kRemedyForFaintInput =
    "Build with `validation` data that is this small throughout, which keeps such tensors in FP32, or with the "
    "precision bf16 or fp32";

/// Throws the error that says what happened and what helps. The caller adds where.
[[noreturn]] void refuse_fault(Fault fault);

/// For a step with an index that is out of range: if it checks a requirement, refuses with the reason for that.
void refuse_if_requirement(std::span<const Node* const> nodes, std::string_view when = {});

/// Whether rounding the node's result to its 16-bit type must report an overflow. That holds for the roundings that a
/// build adds. Those of a model that is narrow itself give an infinity, as they do in its own framework.
bool reports_overflow(const Node& node, const Config& config);

/// `program`, whose last rounding to 16 bits, if it ends in one, reports an overflow.
Program reporting_overflow(Program program);

/// In an INT8 build, has each rounding to 8 bits that a NaN can reach report it. Those of a model that is built as it
/// is give a number, as in its own framework. Gives nothing if no node changes.
std::optional<Graph> reporting_nans(const Graph& graph, const Config& config);

}  // namespace kiln
