// The fused Attention.
#include <algorithm>

#include "backends/cuda/ops/attention/attention_bias.hpp"
#include "backends/cuda/ops/attention/attention_variants.hpp"
#include "backends/cuda/ops/families.hpp"
#include "backends/cuda/ops/gemm/sm90/terms.hpp"
#include "support/format.hpp"
#include "support/numeric.hpp"

namespace kiln::cuda {
namespace {

/// As in merge_key_splits.cuh.
constexpr std::int64_t kMergingLanes = 16;

/// A decoder has few queries, so the heads that share a cache run as one, and read it once.
std::int64_t heads_in_group(const Node& node) {
  const Dim sharing = floor_div(node.inputs[0].dim(2), node.inputs[1].dim(2));
  return node.op.as<op::Attention>()->cached && sharing.is_constant() ? std::max<std::int64_t>(sharing.value(), 1) : 1;
}

AttentionSizes attention_sizes(const Node& node) {
  const Shape& q = node.inputs[0].shape();
  const auto element_bytes = static_cast<std::int64_t>(size_of(node.output().dtype()));
  const std::int64_t group = heads_in_group(node);
  return {q[0] * floor_div(q[2], group), q[1] * group, node.inputs[1].dim(1), q[3].value(),
          node.inputs[2].dim(3).value(), element_bytes};
}

/// Over how many blocks to spread each query's keys. Merging their results takes a second kernel, which few keys do not
/// repay.
Dim key_splits(const AttentionSizes& sizes, std::int64_t sm_count) {
  constexpr std::int64_t kKeysOfABlock = 256;
  const Dim blocks = max(sizes.heads * ceil_div(sizes.queries, Dim(16)), 1);
  return max(min(floor_div(2 * sm_count, blocks), floor_div(sizes.keys - 1, kKeysOfABlock)), 1);
}

/// Defines where one head of q, k or v starts, and how far apart its rows are.
void define_heads(Generator& g, std::string_view name, Value value, const Shape& queries) {
  const Operand heads = attention_heads(value);
  const Dim group = floor_div(queries[2], heads.shape[2]);
  const std::string data = g.input(heads), batch_stride = g.size(heads.shape[0] == 1 ? Dim(0) : heads.strides[0]);
  const std::string sharing = g.size(group);
  g.config().function(format("{}(int batch, int head)", name), format("{} + (batch * {} + head / {} * {})", data,
                                                                      batch_stride, sharing, g.size(heads.strides[2])));
  g.define_size(format("{}_stride", name), heads.strides[1]);
  if (name == "q") g.define_size("q_head_stride", heads.strides[2]);
}

/// How many neighbouring heads a pipeline works on at once: under a mask, those whose keys fit in half the L2 cache.
Dim section_heads(const AttentionSizes& sizes) {
  constexpr std::int64_t kCachedBytes = 24 << 20;
  if (!sizes.skips_keys) return 1;
  const Dim head_bytes = max(sizes.keys, 1) * (sizes.depth + sizes.values) * sizes.element_bytes;
  return max(min(floor_div(kCachedBytes, head_bytes), sizes.heads), 1);
}

bool suits_pipeline(const Node& node, const DeviceProperties& gpu) {
  const auto is_mapped = [](Value value) { return hopper::suits_bulk_copies(attention_heads(value)); };
  return gpu.uses_warpgroups() && is_half(node.output().dtype()) && !node.op.as<op::Attention>()->cached &&
         std::all_of(node.inputs.begin(), node.inputs.begin() + 3, is_mapped);
}

/// The launches of every variant.
struct AttentionLaunches {
  AttentionSizes sizes;
  DeviceProperties gpu;
  DType dtype;
  std::optional<Dim> scanned_rows;  ///< Of a mask whose spans a first kernel finds.
  std::optional<Dim> splits;        ///< Of a cache's keys.
  std::array<std::size_t, 3> slots;

  std::vector<Phase> phases(const AttentionVariant& variant) const {
    std::vector<Phase> all;
    if (scanned_rows) all.push_back({"attention/key_spans"});
    if (variant.is_pipeline()) {
      const Ints queries = {1, variant.query_warps * 16, 1, 64}, keys = {1, variant.warp_keys, 1, 64};
      all.push_back({"attention/attention_pipeline",
                     pipeline_members(sizes, variant, dtype, gpu),
                     {{slots[0], queries}, {slots[1], keys}, {slots[2], keys}}});
    } else {
      all.push_back({"attention/attention"});
    }
    if (splits) all.push_back({"attention/merge_key_splits"});
    return all;
  }

  LaunchPlan plan(const AttentionVariant& variant, const Bindings& symbols) const {
    LaunchPlan plan;
    if (scanned_rows) {
      const std::int64_t rows = scanned_rows->evaluate(symbols);
      plan = {{launch_over(rows * 32, 128)}, static_cast<std::size_t>(rows) * 8};
    }
    const std::int64_t tiles =
        sizes.heads.evaluate(symbols) * ceil_div(sizes.queries.evaluate(symbols), variant.query_warps * 16);
    const bool stays = variant.is_pipeline();
    const std::int64_t threads = variant.query_warps * variant.key_warps * 32 + (stays ? 128 : 0);
    LaunchShape& shape = plan.phases.emplace_back(
        launch_over((stays ? std::min<std::int64_t>(tiles, gpu.sm_count) : tiles) * threads, threads));
    shape.shared_bytes = static_cast<unsigned>(stays ? sizes.shared_bytes(variant, sizes.stages(variant, gpu))
                                                     : sizes.shared_bytes(variant));
    if (!splits) return plan;
    const std::int64_t count = splits->evaluate(symbols);
    const std::int64_t rows = count > 1 ? (sizes.heads * sizes.queries).evaluate(symbols) : 0;
    shape.grid[1] = static_cast<unsigned>(count);
    plan.phases.push_back(launch_over(rows * sizes.values / 8 * kMergingLanes, 128));
    plan.workspace_bytes = static_cast<std::size_t>(count * rows * (round_up(sizes.values, 16) + 8) * 4);
    return plan;
  }
};

}  // namespace

Operand attention_heads(Value value) {
  const int chunk = vector_limit(value.dtype());
  return contiguous_width(strided(value), chunk) == chunk ? strided(value) : dense(value);
}

bool fits_attention(const Node& node) {
  const auto fits = [&](Value value) {
    const Dim& size = value.dim(3);
    return value.dtype() == node.output().dtype() && size.is_constant() && size.value() > 0 && size.value() % 8 == 0 &&
           size.value() <= 256;
  };
  const DType dtype = node.output().dtype();
  return (is_half(dtype) || dtype == DType::kFloat32) &&
         std::all_of(node.inputs.begin(), node.inputs.begin() + 3, fits);
}

bool attention_fits_shared_memory(const Node& node, const DeviceProperties& gpu) {
  return attention_sizes(node).shared_bytes(kSmallestAttention) <= gpu.shared_per_block;
}

Step lower_attention(Generator g, const Node& node) {
  const op::Attention& attention = *node.op.as<op::Attention>();
  const Shape& q = node.inputs[0].shape();
  const DType dtype = node.output().dtype();
  const bool single = dtype == DType::kFloat32, tensor_cores = uses_tensor_cores(dtype, g.device());
  AttentionSizes sizes = attention_sizes(node);
  define_heads(g, "q", node.inputs[0], q);
  define_heads(g, "k", node.inputs[1], q);
  define_heads(g, "v", node.inputs[2], q);
  const BiasUse bias = define_bias(g, node);
  sizes.suits_pipeline = suits_pipeline(node, g.gpu());
  sizes.skips_keys = attention.causal || bias.has_spans;
  sizes.longest_span = attention.longest_span;
  sizes.always_adds_bias = bias.exists && !bias.has_spans;
  g.config().type("T", dtype);
  g.config().constant("kTensorCores", tensor_cores);
  g.define_size("heads", q[2]);
  g.define_kept_size("queries", q[1]);
  g.config().constant("kGroup", heads_in_group(node));
  g.config().constant("kCached", attention.cached);
  g.define_kept_size("capacity", sizes.keys);
  if (attention.cached) g.config().function("spare()", g.input(whole(node.inputs.back())));
  g.define_size("rows", sizes.heads * sizes.queries);
  g.config().constant("kDepth", sizes.depth);
  g.config().constant("kValues", sizes.values);
  g.config().constant("kScale", attention.scale);
  g.config().constant("kSoftcap", attention.softcap);
  g.config().constant("kSelectedBias", attention.selects ? attention.selected_bias : 0.0);
  g.config().constant("kCausal", attention.causal);
  g.config().constant("kZeroHidden", attention.zero_hidden);
  g.define_write(DType::kFloat32, whole(node.output()), 8);
  if (sizes.suits_pipeline) {
    g.define_write(DType::kFloat32, whole(node.output()), 4);
    g.define_size("all_heads", sizes.heads);
    g.define_size("section_heads", section_heads(sizes));
    g.define_size("key_sharing", floor_div(q[2], node.inputs[1].dim(2)));
  }
  AttentionLaunches launches{sizes, g.gpu(), dtype, bias.scanned_rows, {}, {}};
  if (attention.cached) launches.splits = key_splits(sizes, g.gpu().sm_count);
  for (std::size_t i = 0; i < 3; ++i) launches.slots[i] = g.input_slot(attention_heads(node.inputs[i]));
  g.define_size("key_splits", launches.splits.value_or(1));
  Step step = std::move(g).finish(KernelFamily<AttentionVariant>{
      "attention/attention", [&](const Bindings& symbols) { return attention_variants(sizes, launches.gpu, symbols); },
      std::bind_front(&AttentionLaunches::plan, launches), std::bind_front(&AttentionLaunches::phases, launches)});
  if (single && tensor_cores) step.precision = "tf32";
  return step;
}

}  // namespace kiln::cuda
