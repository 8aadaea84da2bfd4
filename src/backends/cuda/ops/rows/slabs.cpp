#include "backends/cuda/ops/rows/slabs.hpp"

#include <algorithm>

#include "support/numeric.hpp"

namespace kiln::cuda {
namespace {

constexpr std::int64_t kSlabThreads = 512;
/// One kernel keeps a row of this length in the registers of a block.
constexpr std::int64_t kRowOfABlock = 16 << 10;

}  // namespace

std::optional<SlabLayout> SlabLayout::of(const Generator& g, const Node& norm) {
  const Value x = norm.inputs[0];
  // Runs of axes that are kept, reduced, kept and reduced.
  Shape runs(4, 1);
  std::size_t run = 0;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (x.dim(axis) == 1) continue;
    if (std::ranges::count(norm.op.as<op::Norm>()->axes, axis) != static_cast<std::ptrdiff_t>(run % 2)) ++run;
    if (run == runs.size()) return std::nullopt;
    runs[run] = runs[run] * x.dim(axis);
  }
  if (run == 1) {
    runs[3] = width_dividing(runs[1], vector_limit(x.dtype()));
    runs[1] = floor_div(runs[1], runs[3]);
  }
  const Dim channels = runs[2] * runs[3];
  if (compute_type(x.dtype()) != DType::kFloat32 || !channels.is_constant() || channels == 0) return std::nullopt;
  SlabLayout layout{runs[0],         runs[1],          runs[2].value(),
                    runs[3].value(), g.gpu().sm_count, width_dividing(channels, vector_limit(x.dtype()))};
  const auto is_worth_timing = std::bind_front(&SlabLayout::is_worth_timing, &layout);
  if (layout.columns() > kSlabThreads || std::ranges::none_of(g.lowering().shapes, is_worth_timing))
    return std::nullopt;
  return layout;
}

bool SlabLayout::is_worth_timing(const Bindings& symbols) const {
  const std::int64_t length = pixels.evaluate(symbols) * group_channels;
  if (groups == 1) return length > kRowOfABlock && images.evaluate(symbols) < 2 * sm_count;
  return length * groups >= 4 * kRowOfABlock && pixels.evaluate(symbols) >= 64;
}

void SlabLayout::define(Generator& g) const {
  const std::int64_t channels = groups * group_channels;
  g.define_size("pixels", pixels);
  g.config().constant("kGroups", groups);
  g.config().constant("kGroupChannels", group_channels);
  g.config().constant("kSlabWidth", width);
  g.config().constant("kExtrasByChannel", g.extras_repeat(channels, pixels * channels));
}

void SlabLayout::add_variants(std::vector<TeamVariant>& variants, const Bindings& symbols) const {
  if (!is_worth_timing(symbols)) return;
  const std::vector<TeamVariant> own = {{kSlabThreads, 0, 1, 4}, {kSlabThreads, 0, 1, 8}, {kSlabThreads, 0, 2, 2}};
  const bool is_likelier = pixels.evaluate(symbols) * group_channels > kRowOfABlock;
  variants.insert(is_likelier ? variants.begin() : variants.end(), own.begin(), own.end());
}

LaunchPlan SlabLayout::plan(const TeamVariant& variant, const Bindings& symbols) const {
  const std::int64_t count = images.evaluate(symbols),
                     turns = ceil_div(pixels.evaluate(symbols), variant.team / columns());
  const std::int64_t slabs =
      std::max<std::int64_t>(std::min(variant.cluster * sm_count / std::max<std::int64_t>(count, 1), turns), 1);
  LaunchShape shape = launch_over(count * variant.team, variant.team);
  shape.grid[1] = static_cast<unsigned>(slabs);
  return {{shape, shape}, static_cast<std::size_t>(count * groups * slabs * 8)};
}

}  // namespace kiln::cuda
