// The cost model of the wgmma kernel's tiles.
#include <algorithm>

#include "backends/cuda/ops/gemm/sm90/tiles.hpp"
#include "support/numeric.hpp"

namespace kiln::cuda::hopper {

double estimate_microseconds(const Tile& tile, const Problem& problem, const DeviceProperties& device) {
  constexpr double kCycles = 1750;   // In a microsecond.
  constexpr double kIntake = 90e3;   // Bytes that an SM takes in from L2 in a microsecond.
  constexpr double kIssue = 0.09;    // For one thread to start a bulk copy.
  constexpr double kLatency = 0.8;   // From a stage's release to its refill.
  constexpr double kOutflow = 25e3;  // Bytes that an SM stores in a microsecond while all do.
  const double rows = tile.rows(), columns = tile.columns;
  const auto steps = static_cast<double>(ceil_div(problem.steps, tile.split));
  const auto rounds = static_cast<double>(ceil_div(tile.count(problem) * tile.cluster(), device.sm_count));
  const int fitting = device.shared_per_sm / (tile.shared_bytes(problem) + 1024);
  const double resident =
      std::min<double>({rounds, static_cast<double>(tile.staged ? tile.per_sm : 3),
                        static_cast<double>(tile.blocks_per_sm(problem)), static_cast<double>(fitting)});
  // Below 64 columns, reading the operands from shared memory takes longer than multiplying them.
  const double multiply = rows / 64 * problem.step_bytes / 32 * std::max(columns / 2, (64 + columns) / 4) / kCycles;
  const double taps = tile.patches ? problem.filter.taps : 1, ahead = tile.stages * taps;
  // A pair reads half the weights from L2, but each of its SMs still takes them all in.
  const double weights = tile.keeps_weights ? columns / rounds : tile.pair > 1 ? columns * 0.75 : columns;
  const double fetched = (tile.input_rows(problem) / taps + weights) * problem.step_bytes;
  const double step = std::max({multiply, fetched / kIntake, (1 / taps + !tile.keeps_weights) * kIssue / resident,
                                steps * rounds > ahead ? kLatency / (ahead * resident) : 0});
  const double elements = rows * columns / tile.split;
  const double epilogue = elements * (problem.epilogue_length + 2) / (tile.warpgroups > 1 ? 96 : 64) / kCycles;
  const bool moves_slivers = tile.staged && tile.box_bytes(problem) == 32 && problem.columns > tile.columns;
  const double outflow = moves_slivers ? kOutflow * 0.6 : kOutflow;
  const double traffic = elements * problem.out_bytes * (problem.has_residual ? 2 : 1) / outflow;
  if (tile.staged) {
    const bool overlaps = tile.teams > 1 || resident > 1;
    const double busy = overlaps ? std::max(steps * step, epilogue) : steps * step + epilogue;
    const double each =
        tile.output_buffers * resident > 1 ? std::max(busy, traffic) : std::max(busy, epilogue + 2 * traffic);
    return 1.9 + rounds * each + 0.1 * rounds * std::min(busy, traffic) + (overlaps ? epilogue : 0) + traffic / 2;
  }
  const double early = std::min<double>(steps, tile.stages) * step * columns / (rows + columns) / 2;
  const double exchange = tile.split > 1 ? 0.35 + rows * columns * 4 / 60e3 : 0;
  // A block that takes over half an SM keeps the next kernel from fetching its weights early.
  const double crowding = tile.shared_bytes(problem) * resident > device.shared_per_sm / 2.0 ? 0.3 : 0;
  return 0.5 + rounds / resident + rounds * (steps * step + std::max(epilogue, traffic)) - early + exchange + crowding;
}

double memory_microseconds(double bytes) {
  constexpr double kCached = 24e6, kCacheRate = 5.5e6, kMemoryRate = 2.8e6;
  return std::max(bytes / kCacheRate, (bytes - kCached / 2) / kMemoryRate);
}

}  // namespace kiln::cuda::hopper
