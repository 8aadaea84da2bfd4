#include "backends/cuda/ops/gemm/sm90/tiles.hpp"

#include <algorithm>

#include "backends/cuda/ops/gemm/sm90/parameters.cuh"
#include "support/format.hpp"
#include "support/numeric.hpp"

namespace kiln::cuda::hopper {
namespace {

// {columns, warpgroups}
constexpr Tile kOneShotTiles[] = {{32, 1}, {64, 1}, {96, 1}, {128, 1}, {32, 2}, {64, 2}, {128, 2}, {256, 2}};
constexpr int kSplits[] = {1, 2, 3, 4, 6, 8};
// {columns, warpgroups, slabs, teams}. 192 rows or columns often fill the last wave better than a power of two.
constexpr Tile kPersistentTiles[] = {{32, 2, 1, 1},  {32, 2, 2, 1},  {64, 1, 1, 2},  {64, 1, 2, 2},  {64, 2, 1, 1},
                                     {64, 2, 2, 1},  {64, 3, 1, 1},  {96, 2, 1, 1},  {128, 1, 1, 1}, {128, 1, 1, 2},
                                     {128, 1, 2, 2}, {128, 2, 1, 1}, {128, 2, 2, 1}, {128, 3, 1, 1}, {192, 2, 1, 1},
                                     {192, 3, 1, 1}, {256, 1, 1, 2}, {256, 2, 1, 1}};

class TileList {
 public:
  TileList(const Problem& problem, const DeviceProperties& device) : problem_(problem), device_(device) {}

  void add_one_shot(Tile tile) {
    const std::int64_t blocks = tile.blocks(problem_, device_), sms = device_.sm_count;
    const bool smallest = tile.columns == problem_.column_multiple && tile.warpgroups == 1;
    if (tile.split > 1 && (blocks > 2 * sms || 2 * tile.split > problem_.steps || tile.columns > 128)) return;
    if (tile.split > 1 && problem_.sum_sets > 1) return;
    if (!smallest && (blocks < sms / 3 || (blocks > 4 * sms && can_be_persistent()))) return;
    for (int share = blocks <= sms ? 1 : 2; share <= 3; ++share) {
      add(tile, share, ceil_div(problem_.steps, tile.split));
    }
  }

  void add_persistent(Tile tile) {
    tile.staged = true;
    const std::int64_t count = tile.count(problem_), rounds = ceil_div(count, device_.sm_count);
    if (!can_be_persistent() || tile.columns % problem_.group || count < device_.sm_count * 2 / 3 ||
        rounds < tile.teams) {
      return;
    }
    for (const int buffers : {1, 2, 4}) {
      tile.output_buffers = static_cast<int>(std::min<std::int64_t>(rounds, buffers));
      if (tile.output_buffers < tile.teams) continue;
      for (tile.per_sm = 1; tile.per_sm <= std::min<std::int64_t>({rounds, tile.blocks_per_sm(problem_), 2});
           ++tile.per_sm) {
        const std::int64_t own_rounds = ceil_div(rounds, tile.per_sm);
        for (const bool keeps : {false, true}) {
          tile.keeps_weights = keeps;
          if (keeps &&
              (own_rounds < 2 || device_.sm_count % ceil_div(problem_.columns, tile.columns) > device_.sm_count / 16))
            continue;
          add(tile, tile.per_sm, std::clamp<std::int64_t>(problem_.steps * own_rounds, 2, 12));
        }
      }
    }
  }

  std::vector<Tile> tiles;

 private:
  bool can_be_persistent() const { return !problem_.ragged && !problem_.batched; }

  // With the deepest ring, up to `wanted` stages, that lets `share` blocks sit on one SM.
  void add(Tile tile, int share, std::int64_t wanted) {
    if (problem_.group_outputs % tile.columns || tile.slabs * tile.columns * problem_.sum_sets > 256) return;
    if (tile.columns % problem_.column_multiple) return;
    if (tile.warpgroups > 2 && tile.columns * problem_.sum_sets > 192) return;
    const std::int64_t covered = round_up(problem_.columns, tile.columns);
    if (covered > problem_.columns * 3 / 2 || (tile.columns % 64 && covered != problem_.columns)) return;
    const int room = std::min(device_.shared_per_sm / share - 1024, device_.shared_per_block);
    const int stage_bytes = (tile.rows() + (tile.keeps_weights ? 0 : tile.columns)) * problem_.step_bytes;
    const std::int64_t fit = (room - tile.shared_bytes(problem_)) / stage_bytes;
    if (fit < std::min<std::int64_t>(3, wanted)) return;
    tile.stages = static_cast<int>(std::min<std::int64_t>({fit, wanted, kMaxStages}));
    if (std::find(tiles.begin(), tiles.end(), tile) == tiles.end()) tiles.push_back(tile);
  }

  const Problem& problem_;
  const DeviceProperties& device_;
};

}  // namespace

std::int64_t Tile::count(const Problem& problem) const {
  return problem.batches * ceil_div(problem.rows, rows()) * ceil_div(problem.columns, columns);
}

std::int64_t Tile::blocks(const Problem& problem, const DeviceProperties& device) const {
  if (!staged) return count(problem) * split;
  const std::int64_t multiple = keeps_weights ? ceil_div(problem.columns, columns) : 1;
  return std::min(count(problem), device.sm_count * per_sm / multiple * multiple);
}

int Tile::shared_bytes(const Problem& problem) const {
  const int inbox = split > 1 ? static_cast<int>(round_up(rows() * columns / 256, split)) * 1024 : 0;
  const int buffer = (staged ? rows() * columns * problem.out_bytes : 0) + columns * 4 * problem.constants;
  const int operand_rows = stages * rows() + (keeps_weights ? problem.steps : stages) * columns;
  return operand_rows * problem.step_bytes + output_buffers * buffer + inbox + kBarrierBytes;
}

int Tile::box_bytes(const Problem& problem) const {
  const int bytes = columns * problem.out_bytes;
  return bytes % 128 == 0 ? 128 : bytes % 64 == 0 ? 64 : 32;
}

int Tile::blocks_per_sm(const Problem& problem) const {
  const int held_residual = !staged && problem.has_residual ? columns * problem.out_bytes / 8 : 0;
  const int registers = problem.sum_sets * slabs * columns / 2 + held_residual;
  if (warpgroups * teams > 2 || registers > (warpgroups * teams == 1 ? 96 : 64)) return 1;
  return warpgroups * teams == 1 && columns * problem.sum_sets <= 64 ? 3 : 2;
}

std::string to_string(const Tile& tile) {
  const std::string kind =
      tile.staged ? format("t{}p{}o{}", tile.teams, tile.per_sm, tile.output_buffers) : format("k{}", tile.split);
  return format("{}x{}w{}{}s{}{}", tile.rows(), tile.columns, tile.warpgroups, kind, tile.stages,
                tile.keeps_weights ? "r" : "");
}

double estimate_microseconds(const Tile& tile, const Problem& problem, const DeviceProperties& device) {
  constexpr double kCycles = 1750;   // In a microsecond.
  constexpr double kIntake = 90e3;   // Bytes that an SM takes in from L2 in a microsecond.
  constexpr double kIssue = 0.09;    // For one thread to start a bulk copy.
  constexpr double kLatency = 0.8;   // From a stage's release to its refill.
  constexpr double kOutflow = 25e3;  // Bytes that an SM stores in a microsecond while all do.
  const double rows = tile.rows(), columns = tile.columns;
  const auto steps = static_cast<double>(ceil_div(problem.steps, tile.split));
  const auto rounds = static_cast<double>(ceil_div(tile.count(problem) * tile.split, device.sm_count));
  const int fitting = device.shared_per_sm / (tile.shared_bytes(problem) + 1024);
  const double resident =
      std::min<double>({rounds, static_cast<double>(tile.staged ? tile.per_sm : 3),
                        static_cast<double>(tile.blocks_per_sm(problem)), static_cast<double>(fitting)});
  // Below 64 columns, reading the operands from shared memory takes longer than multiplying them.
  const double multiply = rows / 64 * problem.step_bytes / 32 * std::max(columns / 2, (64 + columns) / 4) / kCycles;
  const double fetched = (tile.keeps_weights ? rows + columns / rounds : rows + columns) * problem.step_bytes;
  const double step = std::max({multiply, fetched / kIntake, (tile.keeps_weights ? 1 : 2) * kIssue / resident,
                                steps * rounds > tile.stages ? kLatency / (tile.stages * resident) : 0});
  const double elements = rows * columns / tile.split;
  const double epilogue = elements * (problem.epilogue_length + 2) / (tile.warpgroups > 1 ? 96 : 64) / kCycles;
  const double traffic = elements * problem.out_bytes * (problem.has_residual ? 2 : 1) / kOutflow;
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

std::vector<Tile> candidate_tiles(const Problem& problem, const DeviceProperties& device) {
  TileList list(problem, device);
  for (Tile tile : kOneShotTiles) {
    for (const int split : kSplits) {
      tile.split = split;
      list.add_one_shot(tile);
    }
  }
  for (const Tile& tile : kPersistentTiles) list.add_persistent(tile);
  std::stable_sort(list.tiles.begin(), list.tiles.end(), [&](const Tile& a, const Tile& b) {
    return estimate_microseconds(a, problem, device) < estimate_microseconds(b, problem, device);
  });
  return std::move(list.tiles);
}

}  // namespace kiln::cuda::hopper
