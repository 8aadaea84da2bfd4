// The fused Attention.
#include <algorithm>

#include "backends/cuda/ops/families.hpp"
#include "support/format.hpp"
#include "support/numeric.hpp"

namespace kiln::cuda {
namespace {

/// As in attention.cuh.
constexpr std::int64_t kMergingLanes = 16;

/// A block has `query_warps` times `key_warps` warps. Each takes 16 queries, and `warp_keys` keys of each tile.
struct AttentionVariant {
  std::int64_t query_warps = 1, key_warps = 1, warp_keys = 16;
  std::int64_t warpgroups = 0;  ///< 1 to multiply with wgmma.

  bool operator==(const AttentionVariant&) const = default;
  KILN_ATTRIBUTES(query_warps, key_warps, warp_keys, warpgroups)
};

constexpr AttentionVariant kSmallestAttention = {.query_warps = 2};

struct AttentionSizes {
  /// `heads` counts the groups of every batch, and `queries` those of a whole group.
  Dim heads, queries, keys;
  std::int64_t depth = 0, values = 0, element_bytes = 2;

  /// As attention_tile.cuh lays it out.
  std::int64_t shared_bytes(const AttentionVariant& variant) const {
    const std::int64_t key_bytes = round_up(depth * element_bytes, 128);
    const std::int64_t value_bytes = round_up(values * element_bytes, 128);
    const std::int64_t rows = variant.query_warps * 16, tile = variant.key_warps * variant.warp_keys,
                       stages = keys.max() > tile ? 2 : 1;
    return std::max(rows * key_bytes + stages * tile * (key_bytes + value_bytes),
                    variant.key_warps * rows * (round_up(values, 16) + 8) * 4);
  }
};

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

std::vector<AttentionVariant> attention_variants(const AttentionSizes& sizes, const DeviceProperties& gpu,
                                                 const Bindings& symbols) {
  const std::int64_t queries = sizes.queries.evaluate(symbols), keys = sizes.keys.evaluate(symbols);
  const std::int64_t warps = sizes.heads.evaluate(symbols) * ceil_div(queries, 16);
  const bool single = sizes.element_bytes == 4;
  // Registers hold a warp's scores beside its queries and values, and shared memory the keys of several blocks.
  const std::int64_t many = single || sizes.depth + sizes.values > 256 ? 32 : 64, values = round_up(sizes.values, 16);
  std::vector<AttentionVariant> variants;
  const auto add = [&](const AttentionVariant& variant) { variants.push_back(variant); };
  if (keys > 32 && (warps <= 2 * gpu.sm_count || queries <= 16)) {
    // Too few queries to fill the GPU, so the warps share out the keys.
    const std::int64_t part = keys > 128 ? many : 32;
    add({.query_warps = 1, .key_warps = 4, .warp_keys = part});
    add({.query_warps = 2, .key_warps = 4, .warp_keys = part});
    add({.query_warps = 2, .key_warps = 2, .warp_keys = many});
  } else if (queries <= 32) {
    add({.query_warps = queries <= 16 ? 1 : 2, .warp_keys = keys <= 32 ? 32 : many});
  } else {
    // Blocks of equal size, so that the last one is not nearly empty.
    const auto even = [&](std::int64_t most) { return ceil_div(ceil_div(queries, 16), ceil_div(queries, 16 * most)); };
    // The tuner checks its winner against the first variant, which so is the plainer form.
    add({.query_warps = even(4), .warp_keys = many});
    if (gpu.uses_warpgroups() && !single && (values <= 32 || values % 64 == 0)) {
      const bool has_long_tiles = keys >= 512 && many == 64;
      add({.query_warps = 4, .warp_keys = many, .warpgroups = 1});
      add({.query_warps = has_long_tiles ? 4 : 8, .warp_keys = has_long_tiles ? 128 : many, .warpgroups = 1});
    } else {
      add({.query_warps = even(8), .warp_keys = many});
    }
    if (warps <= 8 * gpu.sm_count) add({.query_warps = 2, .key_warps = 2, .warp_keys = many});
  }
  std::vector<AttentionVariant> fitting;
  for (AttentionVariant& variant : variants) {
    while (sizes.shared_bytes(variant) > gpu.shared_per_block && variant.warp_keys > 16) variant.warp_keys /= 2;
    if (sizes.shared_bytes(variant) <= gpu.shared_per_block &&
        std::count(fitting.begin(), fitting.end(), variant) == 0) {
      fitting.push_back(variant);
    }
  }
  return fitting.empty() ? std::vector<AttentionVariant>{kSmallestAttention} : fitting;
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

void define_bias(Generator& g, Value value, const Shape& scores) {
  const Operand bias = broadcast_to(strided(value), scores);
  std::vector<std::string> strides;
  for (const Dim& stride : bias.strides) strides.push_back(g.size(stride));
  g.config().type("Bias", bias.dtype());
  g.config().constant("kBiasWidth", contiguous_width(bias, width_dividing(scores[3], 4)));
  g.config().function("bias(int batch, int head, int query, int key)",
                      format("{} + (batch * {} + head * {} + query * {} + key * {})", g.input(bias), strides[0],
                             strides[1], strides[2], strides[3]));
}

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
  const AttentionSizes sizes = attention_sizes(node);
  define_heads(g, "q", node.inputs[0], q);
  define_heads(g, "k", node.inputs[1], q);
  define_heads(g, "v", node.inputs[2], q);
  const bool has_bias = node.inputs.size() > (attention.cached ? 4 : 3);
  g.config().constant("kHasBias", has_bias);
  if (has_bias) {
    define_bias(g, node.inputs[3], {q[0], q[2], q[1], sizes.keys});
  } else {
    g.config().type("Bias", DType::kFloat32);
    g.config().constant("kBiasWidth", 1);
  }
  g.config().type("T", dtype);
  g.config().constant("kTensorCores", tensor_cores);
  g.define_size("heads", q[2]);
  g.define_size("queries", q[1]);
  g.config().constant("kGroup", heads_in_group(node));
  g.config().constant("kCached", attention.cached);
  g.define_size("capacity", sizes.keys);
  if (attention.cached) g.config().function("spare()", g.input(whole(node.inputs.back())));
  g.define_size("rows", sizes.heads * sizes.queries);
  g.config().constant("kDepth", sizes.depth);
  g.config().constant("kValues", sizes.values);
  g.config().constant("kScale", attention.scale);
  g.config().constant("kSoftcap", attention.softcap);
  g.config().constant("kCausal", attention.causal);
  g.config().constant("kZeroHidden", attention.zero_hidden);
  g.define_write(DType::kFloat32, whole(node.output()), 8);
  const bool may_split = attention.cached;
  const Dim split_count = may_split ? key_splits(sizes, g.gpu().sm_count) : 1;
  g.define_size("key_splits", split_count);
  const auto plan = [sizes, may_split, split_count](const AttentionVariant& variant, const Bindings& symbols) {
    const std::int64_t threads = variant.query_warps * variant.key_warps * 32;
    const std::int64_t blocks =
        sizes.heads.evaluate(symbols) * ceil_div(sizes.queries.evaluate(symbols), variant.query_warps * 16);
    LaunchShape shape = launch_over(blocks * threads, threads);
    shape.shared_bytes = static_cast<unsigned>(sizes.shared_bytes(variant));
    if (!may_split) return LaunchPlan{{shape}};
    const std::int64_t splits = split_count.evaluate(symbols);
    const std::int64_t rows = splits > 1 ? (sizes.heads * sizes.queries).evaluate(symbols) : 0;
    shape.grid[1] = static_cast<unsigned>(splits);
    return LaunchPlan{{shape, launch_over(rows * sizes.values / 8 * kMergingLanes, 128)},
                      static_cast<std::size_t>(splits * rows * (round_up(sizes.values, 16) + 8) * 4)};
  };
  const auto candidates = [&, gpu = g.gpu()](const Bindings& symbols) {
    return attention_variants(sizes, gpu, symbols);
  };
  Step step = std::move(g).finish(KernelFamily<AttentionVariant>{"attention/attention", candidates, plan});
  if (single && tensor_cores) step.precision = "tf32";
  return step;
}

}  // namespace kiln::cuda
