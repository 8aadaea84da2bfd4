// The host's side of norm_store.cuh.
#include <algorithm>

#include "backends/cuda/ops/families.hpp"
#include "backends/cuda/ops/gemm/matvec.hpp"
#include "backends/cuda/ops/gemm/sm90/ending.hpp"
#include "backends/cuda/ops/gemm/sm90/parameters.cuh"
#include "backends/faults.hpp"
#include "support/numeric.hpp"

namespace kiln::cuda::hopper {
namespace {

constexpr int kLargestCluster = 8;

class NormEnding final : public Ending {
 public:
  NormEnding(const Node& norm, bool stores_gemm, const Config& config)
      : Ending(norm, stores_gemm),
        channels_(static_cast<int>(norm.output().dim(-1).value())),
        reports_overflow_(reports_overflow(norm, config)) {}

  std::string name() const override { return "norm"; }
  std::int64_t gemm_rows(const Ints& result) const override { return element_count(result) / channels_; }

  std::vector<Operand> inputs() const override {
    std::vector<Operand> constants;
    for (const Value constant : std::span(node().inputs).subspan(1)) constants.push_back(whole(constant));
    return constants;
  }

  std::vector<Tile> tiles(const Problem& problem, const DeviceProperties& device) const override {
    std::vector<Tile> tiles;
    for (const int columns : {64, 96, 128, 192, 256}) {
      if (channels_ % columns != 0 || channels_ / columns > kLargestCluster) continue;
      for (const int warpgroups : {1, 2}) {
        Tile tile{.columns = columns, .warpgroups = warpgroups};
        for (int share = 1; share <= std::min(2, tile.blocks_per_sm(problem)); ++share) {
          const int room = std::min(device.shared_per_sm / share - 1024, device.shared_per_block);
          tile.stages = 0;
          const int fit = (room - shared_bytes(tile, problem)) / ((tile.rows() + columns) * problem.step_bytes);
          tile.stages = std::min({fit, problem.steps, kMaxStages});
          if (fit >= std::min(3, problem.steps) && std::ranges::count(tiles, tile) == 0) tiles.push_back(tile);
        }
      }
    }
    return tiles;
  }

  double microseconds(const Tile& tile, const Problem& problem, const DeviceProperties& device) const override {
    constexpr int kNormInstructions = 6;
    Problem longer = problem;
    longer.epilogue_length += kNormInstructions;
    longer.out_bytes *= stores_gemm() ? 2 : 1;
    DeviceProperties usable = device;
    usable.sm_count = device.sms_for_clusters_of(channels_ / tile.columns);
    // A few blocks have the L2 cache to themselves. Many wait for each other, with no other work to overlap.
    return estimate_microseconds(tile, longer, usable) * (2 * tile.count(problem) <= usable.sm_count ? 0.85 : 1.3);
  }

  void define(ConfigStruct& config, const Tile& tile) const override {
    const std::vector<Value>& operands = node().inputs;
    const op::Norm& norm = *node().op.as<op::Norm>();
    config.constant("kCluster", channels_ / tile.columns);
    config.constant("kEndingBytes", own_bytes(tile));
    config.constant("kStoresSums", stores_gemm());
    config.constant("kRms", norm.rms);
    config.constant("kNormOperands", operands.size() - 1);
    config.constant("kNormReportsOverflow", reports_overflow_);
    config.type("Gain", operands[std::min<std::size_t>(1, operands.size() - 1)].dtype());
    config.type("Bias", operands.back().dtype());
    config.static_function("epsilon()", double_source(norm.epsilon));
  }

  LaunchShape launch_shape(const Tile& tile, const Problem& problem, const DeviceProperties& device) const override {
    return {{static_cast<unsigned>(tile.blocks(problem, device)), 1, 1},
            {static_cast<unsigned>(tile.threads()), 1, 1},
            static_cast<unsigned>(shared_bytes(tile, problem)),
            static_cast<unsigned>(channels_ / tile.columns)};
  }

 private:
  /// Two floats for each column, and two for each row from each block.
  int own_bytes(const Tile& tile) const { return 8 * (tile.columns + tile.rows() * (channels_ / tile.columns)); }
  int shared_bytes(const Tile& tile, const Problem& problem) const {
    return tile.shared_bytes(problem) + own_bytes(tile);
  }

  int channels_;
  bool reports_overflow_;
};

}  // namespace

std::shared_ptr<const Ending> make_norm_ending(const Plan& plan, const Node& norm, bool stores_gemm,
                                               const Device& device) {
  const Problem& problem = plan.problem;
  const bool is_plain = !problem.batched && !problem.ragged && problem.group_outputs == 0 && problem.sum_sets == 1;
  if (!is_plain || !normalizes_rows_by_constants(norm) || !is_half(plan.output.dtype()) ||
      norm.output().dim(-1) != plan.channels() || plan.pixels > 1 ||
      !std::ranges::all_of(norm.inputs, [](Value operand) { return size_of(operand.dtype()) > 1; })) {
    return nullptr;
  }
  auto ending = std::make_shared<const NormEnding>(norm, stores_gemm, device.config());
  return ending->tiles(problem, device.properties()).empty() ? nullptr : ending;
}

}  // namespace kiln::cuda::hopper
