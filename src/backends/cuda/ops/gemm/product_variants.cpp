#include "backends/cuda/ops/gemm/product_variants.hpp"

#include <algorithm>
#include <array>
#include <bit>

#include "backends/cuda/ops/families.hpp"
#include "support/numeric.hpp"

namespace kiln::cuda {
namespace {

struct ProductTile {
  std::int64_t m, n, warps_m, warps_n;
};

// A warp on tensor cores takes up to 64 by 64 results, and in plain FP32 up to 32 by 64.
constexpr std::array<ProductTile, 6> kTensorTiles = {
    {{128, 128, 2, 2}, {128, 64, 2, 2}, {64, 64, 2, 2}, {128, 32, 4, 1}, {32, 64, 2, 2}, {64, 32, 4, 1}}};
constexpr std::array<ProductTile, 6> kPlainTiles = {
    {{128, 128, 4, 2}, {128, 64, 4, 1}, {64, 64, 2, 2}, {128, 32, 4, 1}, {32, 64, 2, 2}, {64, 32, 4, 1}}};
constexpr std::int64_t kSlabBytes = 128;
constexpr std::size_t kProductCandidates = 5;

/// As product_tile.cuh lays it out.
std::int64_t tile_shared_bytes(const ProductSizes& sizes, std::int64_t m, std::int64_t n, std::int64_t stages) {
  const std::int64_t b_rows =
      sizes.b_along_n ? round_up(n, kSlabBytes / static_cast<std::int64_t>(size_of(sizes.dtype))) : n;
  return std::max(stages * (m + b_rows) * kSlabBytes, m * (n + 8) * 4);
}

struct RankedVariant {
  double cycles;
  ProductVariant variant;
};

std::vector<ProductVariant> rank_products(const ProductSizes& sizes, const DeviceProperties& gpu,
                                          std::int64_t workspace_limit, const Bindings& symbols) {
  const auto at_least_one = [&](const Dim& dim) { return std::max<std::int64_t>(dim.evaluate(symbols), 1); };
  const std::int64_t batches = at_least_one(sizes.batches), m = at_least_one(sizes.m), n = at_least_one(sizes.n);
  const std::int64_t k = at_least_one(sizes.k), count = at_least_one(sizes.count);
  const auto bytes = static_cast<std::int64_t>(size_of(sizes.dtype));
  const auto real = [](std::int64_t value) { return static_cast<double>(value); };
  // Rough figures for one SM, in cycles. They only order a shortlist, which the tuner then times.
  constexpr double kLatency = 600, kBytesPerCycle = 48, kSecondKernel = 3000;
  const double products_per_cycle = sizes.tensor_cores ? 3000 / real(bytes) : 100;

  const std::int64_t vectors = ceil_div(k, sizes.a_width), teams = count / sizes.width;
  std::int64_t team = 1;
  while (team < 256 && team < vectors && teams * team < std::int64_t{gpu.sm_count} * 256) team *= 2;
  const double dot_cycles =
      kLatency * real(ceil_div(vectors, 2 * team)) + real(count) * real(k) / (12.0 * gpu.sm_count);
  std::vector<RankedVariant> ranked = {{dot_cycles, {.warps_m = team}}};
  if (!sizes.tensor_cores && sizes.dtype != DType::kFloat32) return {ranked[0].variant};

  const std::int64_t slabs = ceil_div(k * bytes, kSlabBytes), depth = std::min(k, kSlabBytes / bytes);
  // The workspace grows with the shapes, so the largest that may come must fit.
  const double most_sums = real(sizes.count.max() > kMaxElements ? count * 64 : sizes.count.max());
  for (const ProductTile& tile : sizes.tensor_cores ? kTensorTiles : kPlainTiles) {
    const std::int64_t tiles = batches * ceil_div(m, tile.m) * ceil_div(n, tile.n);
    // Without asynchronous copies, more stages would hide no latency and only leave room for fewer blocks.
    const bool two_stages = !gpu.has_async_copies() || (!sizes.tensor_cores && tile.m == 128);
    std::int64_t stages = two_stages ? 2 : std::clamp<std::int64_t>(slabs, 2, tile.m == 128 ? 3 : 4);
    while (stages > 2 && tile_shared_bytes(sizes, tile.m, tile.n, stages) > gpu.shared_per_block) --stages;
    if (tile_shared_bytes(sizes, tile.m, tile.n, stages) > gpu.shared_per_block) continue;
    const double area = real(tile.m * tile.n);
    const double slab_cycles =
        area * real(depth) / products_per_cycle + real((tile.m + tile.n) * depth * bytes) / kBytesPerCycle;
    RankedVariant best = {1e300, {}};
    for (std::int64_t splits = 1; splits <= 16 && (splits == 1 || splits * 2 <= slabs); splits *= 2) {
      if (splits > 1 && most_sums * real(splits * 4) > real(workspace_limit)) break;
      const double waves = real(ceil_div(tiles * splits, gpu.sm_count)), turns = real(ceil_div(slabs, splits));
      double cycles =
          std::max(waves * slab_cycles, kLatency / real(stages - 1)) * turns + waves * area / 8 + 2 * kLatency;
      if (splits > 1) cycles += kSecondKernel + real(count * splits * 8) / (kBytesPerCycle * gpu.sm_count);
      if (cycles < best.cycles) best = {cycles, {tile.m, tile.n, tile.warps_m, tile.warps_n, stages, splits}};
    }
    ranked.push_back(best);
  }
  std::stable_sort(ranked.begin(), ranked.end(), [](const auto& a, const auto& b) { return a.cycles < b.cycles; });
  std::vector<ProductVariant> variants;
  for (const RankedVariant& entry : ranked) {
    if (variants.size() < kProductCandidates && entry.cycles < 2 * ranked[0].cycles) variants.push_back(entry.variant);
  }
  return variants;
}

LaunchPlan plan_product(const ProductSizes& sizes, const ProductVariant& variant, const Bindings& symbols) {
  const std::int64_t batches = sizes.batches.evaluate(symbols), m = sizes.m.evaluate(symbols),
                     n = sizes.n.evaluate(symbols);
  if (variant.tile_m == 0) return {{launch_teams(batches * m * n / sizes.width, variant.warps_m, 1, 1)}};
  const std::int64_t threads = variant.warps_m * variant.warps_n * 32, splits = variant.splits,
                     count = sizes.count.evaluate(symbols);
  LaunchShape tiles =
      launch_over(batches * ceil_div(m, variant.tile_m) * ceil_div(n, variant.tile_n) * threads, threads);
  tiles.grid[1] = static_cast<unsigned>(splits);
  tiles.shared_bytes = static_cast<unsigned>(tile_shared_bytes(sizes, variant.tile_m, variant.tile_n, variant.stages));
  if (splits == 1) return {{tiles}};
  return {{tiles, launch_over(count / sizes.width, 128)}, static_cast<std::size_t>(count * splits * 4)};
}

}  // namespace

KernelFamily<ProductVariant> product_family(const ProductSizes& sizes, const DeviceProperties& gpu,
                                            std::int64_t workspace_limit) {
  return {"gemm/product", [=](const Bindings& symbols) { return rank_products(sizes, gpu, workspace_limit, symbols); },
          [sizes](const ProductVariant& variant, const Bindings& symbols) {
            return plan_product(sizes, variant, symbols);
          }};
}

}  // namespace kiln::cuda
