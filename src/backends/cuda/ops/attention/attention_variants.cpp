#include "backends/cuda/ops/attention/attention_variants.hpp"

#include <algorithm>

#include "backends/cuda/jit/codegen.hpp"
#include "backends/cuda/jit/config_struct.hpp"
#include "support/format.hpp"
#include "support/numeric.hpp"

namespace kiln::cuda {
namespace {

std::vector<AttentionVariant> tiled_variants(const AttentionSizes& sizes, const DeviceProperties& gpu,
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
    add({.query_warps = even(4), .warp_keys = many});
    if (gpu.uses_warpgroups() && !single && (values <= 32 || values % 64 == 0)) {
      const bool has_long_tiles = keys >= 512 && many == 64;
      add({.query_warps = 4, .warp_keys = many, .form = AttentionVariant::kWarpgroups});
      add({.query_warps = has_long_tiles ? 4 : 8,
           .warp_keys = has_long_tiles ? 128 : many,
           .form = AttentionVariant::kWarpgroups});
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

/// The longest tile of keys whose scores and weights fit in a thread's registers beside its values; maybe 0.
std::int64_t longest_key_tile(const AttentionSizes& sizes, std::int64_t query_warps, const DeviceProperties& gpu) {
  const std::int64_t registers = query_warps == 8 ? 196 : 130;
  AttentionVariant variant{query_warps, 1, (registers - round_up(sizes.values, 16) / 2) * 4 / 3 / 16 * 16};
  while (variant.warp_keys > 0 && sizes.shared_bytes(variant, {}) > gpu.shared_per_block) variant.warp_keys -= 16;
  return variant.warp_keys;
}

/// In the time of one score. A tile costs some more than its keys, and so does each tile of queries.
std::int64_t pipeline_cost(const AttentionVariant& variant, std::int64_t heads, std::int64_t queries, std::int64_t keys,
                           const DeviceProperties& gpu) {
  const std::int64_t rounds = ceil_div(heads * ceil_div(queries, variant.query_warps * 16), gpu.sm_count);
  const std::int64_t overhead = variant.query_warps == 8 ? 24 : 8;
  return rounds * variant.query_warps * (ceil_div(keys, variant.warp_keys) * (variant.warp_keys + overhead) + 64);
}

std::vector<AttentionVariant> pipeline_variants(const AttentionSizes& sizes, const DeviceProperties& gpu,
                                                const Bindings& symbols) {
  const std::int64_t heads = sizes.heads.evaluate(symbols), queries = sizes.queries.evaluate(symbols),
                     keys = std::max<std::int64_t>(sizes.keys.evaluate(symbols), 1);
  std::vector<AttentionVariant> variants;
  if (!sizes.suits_pipeline || queries <= 64 || heads * ceil_div(queries, 128) * 4 < gpu.sm_count) return variants;
  for (const std::int64_t query_warps : {8, 12}) {
    // A bias needs registers too.
    const std::int64_t longest =
        std::min<std::int64_t>(longest_key_tile(sizes, query_warps, gpu), sizes.always_adds_bias ? 128 : 256);
    if (longest < 64) continue;
    for (const std::int64_t limit : {std::min<std::int64_t>(longest, 128), longest}) {
      const std::int64_t even = round_up(ceil_div(keys, ceil_div(keys, limit)), 16);
      const AttentionVariant variant{query_warps, 1, even, AttentionVariant::kPipelineInTurns};
      if (std::ranges::count(variants, variant) == 0) variants.push_back(variant);
    }
  }
  std::ranges::stable_sort(variants, {}, [&](const AttentionVariant& variant) {
    // A mask's edge cuts fewer square tiles.
    const bool is_square = variant.warp_keys == variant.query_warps * 16;
    return std::pair(sizes.skips_keys && !is_square, pipeline_cost(variant, heads, queries, keys, gpu));
  });
  for (std::size_t i = 0, count = std::min<std::size_t>(variants.size(), 2); i < count; ++i) {
    variants.push_back(variants[i]);
    variants.back().form = AttentionVariant::kPipeline;
  }
  return variants;
}

/// A member that multiplies 64 rows by `columns` over 16 of K, into `d`. An instruction's text cannot come from a
/// template. With `weighs`, the left operand is in registers and the right one transposed.
std::string product_member(std::string_view name, DType dtype, std::int64_t columns, bool adds, bool weighs) {
  std::vector<std::string> sums, bound;
  for (std::int64_t i = 0; i < columns / 2; ++i) {
    sums.push_back(format("%{}", i));
    bound.push_back(format("\"{}f\"(d[{}][{}])", adds ? "+" : "=", i / 4, i % 4));
  }
  const std::size_t n = sums.size();
  const std::string operands = weighs ? format("{{%{}, %{}, %{}, %{}}}, %{}, 1, 1, 1, 1", n, n + 1, n + 2, n + 3, n + 4)
                                      : format("%{}, %{}, {}, 1, 1, 0, 0", n, n + 1, adds ? 1 : 0);
  return format(R"(  static DEV void {0}(f32 (*d)[4], {1} a, u64 b) {{
    asm volatile("wgmma.mma_async.sync.aligned.m64n{2}k16.f32.{3}.{3} {{{4}}}, {5};" : {6} : {7}, "l"(b));
  }}
)",
                name, weighs ? "const u32*" : "u64", columns, device_type(dtype), join(sums), operands, join(bound),
                weighs ? R"("r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]))" : R"("l"(a))");
}

}  // namespace

std::int64_t AttentionSizes::shared_bytes(const AttentionVariant& variant) const {
  const std::int64_t key_bytes = round_up(depth * element_bytes, 128);
  const std::int64_t value_bytes = round_up(values * element_bytes, 128);
  const std::int64_t rows = variant.query_warps * 16, tile = variant.key_warps * variant.warp_keys,
                     stages = keys.max() > tile ? 2 : 1;
  return std::max(rows * key_bytes + stages * tile * (key_bytes + value_bytes),
                  variant.key_warps * rows * (round_up(values, 16) + 8) * 4);
}

std::int64_t AttentionSizes::shared_bytes(const AttentionVariant& variant, const PipelineStages& stages) const {
  constexpr std::int64_t kBarriersAndSpans = 256;
  const std::int64_t key_bytes = round_up(depth * element_bytes, 128);
  return stages.queries * variant.query_warps * 16 * key_bytes +
         stages.keys * variant.warp_keys * (key_bytes + round_up(values * element_bytes, 128)) + kBarriersAndSpans;
}

PipelineStages AttentionSizes::stages(const AttentionVariant& variant, const DeviceProperties& gpu) const {
  // What shared memory leaves is the L1 cache, through which a bias comes.
  if (const PipelineStages deep{2, 3}; !always_adds_bias && shared_bytes(variant, deep) <= gpu.shared_per_block)
    return deep;
  return {shared_bytes(variant, {2, 2}) <= gpu.shared_per_block ? 2 : 1, 2};
}

std::vector<AttentionVariant> attention_variants(const AttentionSizes& sizes, const DeviceProperties& gpu,
                                                 const Bindings& symbols) {
  std::vector<AttentionVariant> variants = tiled_variants(sizes, gpu, symbols);
  const std::vector<AttentionVariant> pipelines = pipeline_variants(sizes, gpu, symbols);
  if (sizes.longest_span != 0) {
    // The tuner's data has no sequences to time them on.
    const bool is_long = !pipelines.empty() && sizes.longest_span.evaluate(symbols) > 128;
    return {is_long ? pipelines[0] : variants[0]};
  }
  const std::int64_t keys = sizes.keys.evaluate(symbols);
  // The others were never close there, unless by the chance of a mask that the tuner has made up.
  if (!pipelines.empty() && keys >= 1024 && !sizes.always_adds_bias) variants.resize(sizes.skips_keys ? 0 : 1);
  variants.insert(keys >= 256 && !sizes.always_adds_bias ? variants.begin() : variants.end(), pipelines.begin(),
                  pipelines.end());
  return variants;
}

std::string pipeline_members(const AttentionSizes& sizes, const AttentionVariant& variant, DType dtype,
                             const DeviceProperties& gpu) {
  const PipelineStages stages = sizes.stages(variant, gpu);
  ConfigStruct config;
  config.constant("kQueryStages", stages.queries);
  config.constant("kKeyStages", stages.keys);
  config.constant("kTakesTurns", variant.form == AttentionVariant::kPipelineInTurns);
  config.append(product_member("first_scores", dtype, variant.warp_keys, false, false));
  config.append(product_member("add_scores", dtype, variant.warp_keys, true, false));
  config.append(product_member("add_values", dtype, round_up(sizes.values, 16), true, true));
  return config.members();
}

}  // namespace kiln::cuda
