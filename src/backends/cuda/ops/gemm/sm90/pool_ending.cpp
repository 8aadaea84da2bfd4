// The host's side of pool_store.cuh.
#include <algorithm>

#include "backends/cuda/ops/gemm/sm90/ending.hpp"
#include "backends/cuda/ops/gemm/sm90/parameters.cuh"
#include "support/format.hpp"
#include "support/numeric.hpp"

namespace kiln::cuda::hopper {
namespace {

/// With two warpgroups and the loader, they make a block of 512 threads.
constexpr int kPoolingWarps = 7;

class PoolEnding final : public Ending {
 public:
  PoolEnding(const Plan& plan, const Node& pool)
      : Ending(pool, false),
        pool_(*pool.op.as<op::Pool>()),
        in_(static_sizes(std::span(pool.inputs[0].shape()).subspan(1))),
        out_(static_sizes(std::span(pool.output().shape()).subspan(1))),
        pixels_(plan.pixels),
        line_rows_(in_[1] / pixels_) {}

  /// A window of padding alone has no element that could stand in for those outside.
  bool windows_reach_image() const {
    return std::ranges::all_of(Ints{0, 1}, [&](std::int64_t axis) {
      const std::int64_t pad = pool_.window.pads_begin[axis].value();
      return pad >= 0 && pad < pool_.kernel[axis] && (out_[axis] - 1) * pool_.window.strides[axis] - pad < in_[axis];
    });
  }

  std::string name() const override { return "pool"; }
  std::int64_t gemm_rows(const Ints& result) const override { return result[0] * in_[0] * line_rows_; }

  std::vector<Tile> tiles(const Problem& problem, const DeviceProperties& device) const override {
    std::vector<Tile> tiles;
    for (const int teams : {2, 1}) {
      Tile tile{.columns = problem.columns, .warpgroups = 3 - teams, .teams = teams, .staged = true};
      // The lines of a window may start anywhere in a tile.
      const auto held = static_cast<int>(ceil_div(pool_.kernel[0] * line_rows_, tile.rows())) + 1;
      for (tile.output_buffers = held; tile.output_buffers <= std::min(held + 2, kMaxOutputBuffers);
           ++tile.output_buffers) {
        for (const bool keeps : {true, false}) {
          tile.keeps_weights = keeps;
          tile.stages = 0;
          const int stage_bytes = (tile.rows() + (keeps ? 0 : tile.columns)) * problem.step_bytes;
          tile.stages = std::min((device.shared_per_block - tile.shared_bytes(problem)) / stage_bytes, 12);
          if (tile.stages >= 3) tiles.push_back(tile);
        }
      }
    }
    return tiles;
  }

  // Each block computes again the lines that it shares with the block before, and ends in the middle of a tile.
  double microseconds(const Tile& tile, const Problem& problem, const DeviceProperties& device) const override {
    constexpr double kLastLine = 2;  // Which is pooled after the last tile, with nothing to overlap.
    const std::int64_t lines = ceil_div(pooled_lines(problem), device.sm_count) - 1;
    Problem busiest = problem;
    busiest.rows =
        round_up((lines * pool_.window.strides[0] + pool_.kernel[0]) * line_rows_, tile.rows()) * device.sm_count;
    busiest.out_bytes = 0;
    const double waiting = 1.0 * pool_.kernel[0] * line_rows_ / (tile.output_buffers * tile.rows());
    return (estimate_microseconds(tile, busiest, device) + kLastLine) * (1 + waiting / 4);
  }

  void define(ConfigStruct& config, const Tile& /*tile*/) const override {
    config.constant("kMoverWarps", kPoolingWarps);
    config.constant("kWorksInStrips", true);
    config.constant("kPixels", pixels_);
    config.constant("kChannels", in_[2]);
    for (const std::size_t axis : {0, 1}) {
      config.append(format("  static constexpr PoolAxis kPool{} = {{{}, {}, {}, {}, {}}};\n", "YX"[axis], in_[axis],
                           out_[axis], pool_.kernel[axis], pool_.window.strides[axis],
                           pool_.window.pads_begin[axis].value()));
    }
  }

  LaunchShape launch_shape(const Tile& tile, const Problem& problem, const DeviceProperties& device) const override {
    return {{static_cast<unsigned>(std::min<std::int64_t>(pooled_lines(problem), device.sm_count)), 1, 1},
            {static_cast<unsigned>(tile.threads() + 32 * (kPoolingWarps - 1)), 1, 1},
            static_cast<unsigned>(tile.shared_bytes(problem))};
  }

 private:
  std::int64_t pooled_lines(const Problem& problem) const {
    return ceil_div(problem.rows, in_[0] * line_rows_) * out_[0];
  }

  op::Pool pool_;
  Ints in_, out_;  ///< Height, width and channels.
  std::int64_t pixels_, line_rows_;
};

}  // namespace

std::shared_ptr<const Ending> make_pool_ending(const Plan& plan, const Node& node, const DeviceProperties& device) {
  const op::Pool& pool = *node.op.as<op::Pool>();
  const Value x = node.inputs[0];
  const Problem& problem = plan.problem;
  const bool is_plain = x.rank() == 4 && pool.fn == PoolFn::kMax && pool.window.dilations == Ints{1, 1} &&
                        element_count(pool.kernel) <= 16 && is_static(pool.window.pads_begin) &&
                        is_static(std::span(x.shape()).subspan(1)) &&
                        is_static(std::span(node.output().shape()).subspan(1));
  if (!is_plain || (!is_half(x.dtype()) && !is_8bit(x.dtype()))) return nullptr;
  const bool is_one_tile = problem.columns <= 128 && problem.sum_sets == 1 && problem.group_outputs == 0;
  if (!is_one_tile || problem.batched || problem.ragged || x.dim(3).value() * problem.out_bytes % 16 != 0)
    return nullptr;
  auto ending = std::make_shared<const PoolEnding>(plan, node);
  const bool is_empty = product(std::span(node.output().shape()).subspan(1)) == 0;
  return !is_empty && ending->windows_reach_image() && !ending->tiles(problem, device).empty() ? ending : nullptr;
}

}  // namespace kiln::cuda::hopper
