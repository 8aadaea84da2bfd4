// What each family of kernels offers to lower.cpp, to the readers and to the fusion passes.
#pragma once

#include "backends/cuda/ops/generator.hpp"
#include "backends/cuda/ops/lower.hpp"

namespace kiln::cuda {

/// A reader of a node's result, and its width.
struct Reader {
  std::string name;
  int width = 1;
};

struct Lookup {
  std::string code;  ///< Sets `at`, the index in the data that goes with index `i`, and `found`.
  int width = 1;
};

/// How many neighbouring elements one index, or one tuple of them, picks in a gather or a scatter.
Dim elements_per_index(const Node& node);
/// `shape` is that of a gather's result, or of a scatter's updates.
Lookup look_up(Generator& g, const Node& node, const Shape& shape, int limit);

// These give a reader no wider than `limit`.
Reader gather_reader(Generator& g, const Node& node, int limit);
Reader unpack_reader(Generator& g, const Node& node, int limit);
Reader pad_reader(Generator& g, const Node& node, int limit);
Reader pool_reader(Generator& g, const Node& node, int limit);
Reader resize_reader(Generator& g, const Node& node, int limit);
Reader grid_sample_reader(Generator& g, const Node& node, int limit);
Reader roi_align_reader(Generator& g, const Node& node, int limit);

/// An initialiser of `Axis[]` for a window that slides over `x`. `kernel` and `out` have its spatial sizes alone.
std::string window_axes(Generator& g, const Window& window, const Shape& kernel, const Operand& x, const Shape& out);

inline bool is_gather_op(const Op& op) {
  return op.is<op::Gather>() || op.is<op::GatherElements>() || op.is<op::GatherND>();
}
inline bool is_scatter(const Op& op) { return op.is<op::ScatterElements>() || op.is<op::ScatterND>(); }
inline bool is_image_op(const Op& op) {
  return op.is<op::Pool>() || op.is<op::Resize>() || op.is<op::GridSample>() || op.is<op::RoiAlign>();
}
/// Whether `lower_rows` takes it.
bool works_on_rows(const Node& node);
/// Whether this is a Pool with one window, which covers the image.
bool is_global_pool(const Node& node);
/// Whether the fused kernel takes this Attention.
bool fits_attention(const Node& node);
bool attention_fits_shared_memory(const Node& node, const DeviceProperties& gpu);
/// Where the fused kernel reads its queries, keys or values.
Operand attention_heads(Value value);
/// Whether the weights of this Recurrent fit in the registers of the GPU.
bool fits_recurrent(const Node& node, const DeviceProperties& gpu);
bool is_depthwise(const Node& node);

/// Softmax, Norm, Reduce, ArgReduce or a global Pool.
Step lower_rows(Generator g, const Node& node);
Step lower_attention(Generator g, const Node& node);
Step lower_recurrent(Generator g);
Step lower_cumulate(Generator g);
Step lower_top_k(Generator g);
/// Applies the updates to a result that already holds the data.
Step lower_scatter(Generator g);
Step lower_random(Generator g);
Step lower_append(Generator g);
/// One step for the Appends and the queries that append_fusion gave an Attention.
Step lower_attention_operands(const RegionJob& job);
Step lower_sample(Generator g);
Step lower_bit_cast(Generator g);
Step lower_select_boxes(Generator g);
Step lower_product(Generator g);
Step lower_depthwise(Generator g);

/// An expression for exactly this double.
std::string double_source(double value);
/// The launch of a kernel that uses team.cuh.
LaunchShape launch_teams(std::int64_t teams, std::int64_t team, std::int64_t across, std::int64_t cluster);
/// `Generator::define_write` with the epilogue of the generator's node.
void define_epilogue(Generator& g, int width);

}  // namespace kiln::cuda
