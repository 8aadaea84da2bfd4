// How much a model may ask for, so that a small file cannot take unbounded time, memory or stack. docs/limits.md lists
// these for users.
#pragma once

#include <cstdint>

namespace kiln {

constexpr int kMaxRank = 12;
constexpr std::int64_t kMaxTensorBytes = std::int64_t{1} << 40;
/// Of a constant that its file does not spell out, such as a sparse one.
constexpr std::int64_t kMaxImpliedBytes = std::int64_t{1} << 28;
/// Of a stride, dilation, kernel, padding or step, so that no kernel's index arithmetic overflows.
constexpr std::int64_t kMaxWindow = INT32_MAX;

/// The source's nodes, once its functions are inlined.
constexpr std::int64_t kMaxNodes = 1'000'000;
/// Of subgraphs and function calls.
constexpr int kMaxNesting = 32;
/// The results or parts that one node may have.
constexpr std::int64_t kMaxResults = 1 << 16;
/// The source's nodes may become this many core ops each, and this many more in all.
constexpr std::int64_t kCoreOpsForEachNode = 128, kSpareCoreOps = 1 << 16;

/// The steps of arithmetic (see `steps_of`) that a value may take and still count as known while a model is read.
constexpr double kMaxKnownSteps = 1 << 24;
/// The folds in a row that a refit can replay. A weight that needs more is fixed.
constexpr int kMaxRecipeDepth = 1024;

}  // namespace kiln
