// The forms of the fused Attention, and which of them are worth timing.
#pragma once

#include "backends/cuda/ops/kernel_family.hpp"

namespace kiln::cuda {

/// A block has `query_warps` times `key_warps` warps. Each takes 16 queries, and `warp_keys` keys of each tile.
struct AttentionVariant {
  /// Of `form`. The first two are attention.cuh, and the others attention_pipeline.cuh.
  static constexpr std::int64_t kWarps = 0, kWarpgroups = 1, kPipeline = 2, kPipelineInTurns = 3;

  std::int64_t query_warps = 1, key_warps = 1, warp_keys = 16, form = kWarps;

  bool is_pipeline() const { return form >= kPipeline; }
  bool operator==(const AttentionVariant&) const = default;
  KILN_ATTRIBUTES(query_warps, key_warps, warp_keys, form)
};

constexpr AttentionVariant kSmallestAttention = {.query_warps = 2};

/// How many tiles the rings of a pipeline hold.
struct PipelineStages {
  std::int64_t queries = 1, keys = 2;
};

struct AttentionSizes {
  /// `heads` counts the groups of every batch, and `queries` those of a whole group.
  Dim heads, queries, keys;
  std::int64_t depth = 0, values = 0, element_bytes = 2;
  bool suits_pipeline = false;  ///< Whether the GPU has one, and TMA can read the operands.
  bool skips_keys = false;      ///< Whether a mask may shorten the work of a tile.
  bool always_adds_bias = false;
  Dim longest_span = 0;  ///< Of packed sequences, or 0.

  /// As attention_tile.cuh lays it out.
  std::int64_t shared_bytes(const AttentionVariant& variant) const;
  /// As pipeline_memory.cuh does.
  std::int64_t shared_bytes(const AttentionVariant& variant, const PipelineStages& stages) const;
  /// The deepest rings that fit, or else the shallowest.
  PipelineStages stages(const AttentionVariant& variant, const DeviceProperties& gpu) const;
};

/// The likeliest first.
std::vector<AttentionVariant> attention_variants(const AttentionSizes& sizes, const DeviceProperties& gpu,
                                                 const Bindings& symbols);
/// The members that attention_pipeline.cuh needs beyond those of attention.cuh.
std::string pipeline_members(const AttentionSizes& sizes, const AttentionVariant& variant, DType dtype,
                             const DeviceProperties& gpu);

}  // namespace kiln::cuda
