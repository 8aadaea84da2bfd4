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
    const std::int64_t count = tile.count(problem_) * tile.pair, rounds = ceil_div(count, device_.sm_count);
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
          if (tile.pair > 1 && (keeps || tile.per_sm > 1)) continue;
          if (keeps &&
              (own_rounds < 2 || device_.sm_count % ceil_div(problem_.columns, tile.columns) > device_.sm_count / 16))
            continue;
          const std::int64_t loads = problem_.steps / (tile.patches ? problem_.filter.taps : 1) * own_rounds;
          add(tile, tile.per_sm, std::clamp<std::int64_t>(loads, 2, tile.patches ? 4 : 12));
        }
      }
    }
  }

  /// Two blocks in lockstep pay only where the weights are a good part of a long stream.
  void add_pair(Tile tile) {
    tile.pair = 2;
    const bool is_long = tile.count(problem_) * tile.pair > 2 * device_.sm_count && problem_.steps >= 6;
    if (is_long && tile.columns >= 128 && tile.rows() >= 128 && problem_.rows > tile.rows()) add_persistent(tile);
  }

  /// Unless too much of the tiles would overhang the images.
  void add_patches(Tile tile) {
    tile.patches = true;
    if (problem_.filter.taps == 1 || tile.columns > 128) return;
    const std::int64_t covered = tile.count(problem_) / ceil_div(problem_.columns, tile.columns) * tile.rows();
    if (covered * 5 <= problem_.rows * 7) add_persistent(tile);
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
    const auto deepen = [&](int& depth, std::int64_t most) {
      while (depth < most && tile.shared_bytes(problem_) <= room) ++depth;
      if (tile.shared_bytes(problem_) > room) --depth;
    };
    const bool streams_taps = tile.patches && !tile.keeps_weights;
    if (streams_taps) tile.weight_stages = 5;
    deepen(tile.stages, std::min<std::int64_t>(wanted, streams_taps ? 3 : kMaxStages));
    if (tile.stages < std::min<std::int64_t>(tile.patches ? 2 : 3, wanted)) return;
    if (streams_taps) deepen(tile.weight_stages, 12);
    if (std::find(tiles.begin(), tiles.end(), tile) == tiles.end()) tiles.push_back(tile);
  }

  const Problem& problem_;
  const DeviceProperties& device_;
};

}  // namespace

int Tile::input_rows(const Problem& problem) const {
  return patches ? (kPatchWidth + problem.filter.reach_x) * (rows() / kPatchWidth + problem.filter.reach_y) : rows();
}

int Tile::weight_slots(const Problem& problem) const {
  return keeps_weights ? problem.steps : patches ? weight_stages : stages;
}

std::int64_t Tile::count(const Problem& problem) const {
  const std::int64_t across = ceil_div(problem.columns, columns);
  if (!patches) return problem.batches * ceil_div(problem.rows, rows() * pair) * across;
  const std::int64_t images = problem.rows / (problem.height * problem.width);
  return images * ceil_div(problem.height, rows() / kPatchWidth) * ceil_div(problem.width, kPatchWidth) * across;
}

std::int64_t Tile::blocks(const Problem& problem, const DeviceProperties& device) const {
  if (!staged) return count(problem) * split;
  const std::int64_t multiple = keeps_weights ? ceil_div(problem.columns, columns) : 1;
  return std::min(count(problem), device.sm_count * per_sm / pair / multiple * multiple) * pair;
}

int Tile::shared_bytes(const Problem& problem) const {
  const int inbox = split > 1 ? static_cast<int>(round_up(rows() * columns / 256, split)) * 1024 : 0;
  const int buffer = (staged ? rows() * columns * problem.out_bytes : 0) + columns * 4 * problem.constants;
  const int input = static_cast<int>(round_up(input_rows(problem) * problem.step_bytes, 1024));
  return stages * input + weight_slots(problem) * columns * problem.step_bytes + output_buffers * buffer + inbox +
         kBarrierBytes;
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
  return format("{}x{}w{}{}s{}{}{}{}", tile.rows(), tile.columns, tile.warpgroups, kind, tile.stages,
                tile.keeps_weights ? "r" : "", tile.pair > 1 ? "m" : "", tile.patches ? "h" : "");
}

std::vector<Tile> candidate_tiles(const Problem& problem, const DeviceProperties& device) {
  TileList list(problem, device);
  for (Tile tile : kOneShotTiles) {
    for (const int split : kSplits) {
      tile.split = split;
      list.add_one_shot(tile);
    }
  }
  for (const Tile& tile : kPersistentTiles) {
    list.add_persistent(tile);
    list.add_pair(tile);
    list.add_patches(tile);
  }
  std::stable_sort(list.tiles.begin(), list.tiles.end(), [&](const Tile& a, const Tile& b) {
    return estimate_microseconds(a, problem, device) < estimate_microseconds(b, problem, device);
  });
  return std::move(list.tiles);
}

}  // namespace kiln::cuda::hopper
