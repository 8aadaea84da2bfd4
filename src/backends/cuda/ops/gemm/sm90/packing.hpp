// Weights and epilogue constants in the order in which gemm.cuh reads them.
#pragma once

#include <cstdint>
#include <vector>

#include "backends/cuda/ops/gemm/sm90/plan.hpp"

namespace kiln::cuda::hopper {

/// The weights, and straight after them the table of constants.
Tensor pack_weights(const Plan& plan);
std::int64_t packed_bytes(const Problem& problem);
std::size_t table_offset(const Problem& problem);

/// A constant's elements as the bits of floats, or of ints.
std::vector<std::uint32_t> constant_words(const Tensor& values);

/// See SharedMatrix.
std::string chunk_offset_source(const Problem& problem);

}  // namespace kiln::cuda::hopper
