#include "backends/cuda/ops/gemm/sm90/tiles.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <set>

namespace kiln::cuda::hopper {
namespace {

DeviceProperties hopper_with(int sm_count) { return {"H100", 90, sm_count, 232448, 233472}; }

TEST(HopperTiles, EveryProblemHasCandidatesThatFitTheDevice) {
  for (const int sms : {16, 114, 132}) {
    for (const std::int64_t rows : {1, 49, 3136, 6000, 1605632}) {
      for (const int columns : {32, 96, 192, 1024, 50304}) {
        for (const int kind : {0, 1, 2, 3, 4, 5}) {
          const Problem problem{.rows = rows,
                                .columns = columns,
                                .steps = kind % 2 ? 1 : 72,
                                .out_bytes = 1 << kind % 3,
                                .constants = kind + 1,
                                .group = kind == 1 && columns % 64 == 0 ? 64 : 32,
                                .group_outputs = kind == 3 ? 32 : 0,
                                .ragged = kind == 4};
          const std::vector<Tile> tiles = candidate_tiles(problem, hopper_with(sms));
          ASSERT_FALSE(tiles.empty()) << rows << " x " << columns << ", kind " << kind;
          std::set<std::string> names;
          for (const Tile& tile : tiles) {
            ASSERT_LE(tile.shared_bytes(problem), 232448);
            ASSERT_LE(tile.split, problem.steps);
            ASSERT_EQ(problem.group_outputs % tile.columns, 0);
            ASSERT_FALSE(tile.staged && (problem.ragged || tile.output_buffers < tile.teams || tile.stages < 2));
            ASSERT_TRUE(names.insert(to_string(tile)).second) << "a cache could not tell two tiles apart";
          }
        }
      }
    }
  }
}

TEST(HopperTiles, PatchesFitTheDeviceAndComeFirstOnLargeImages) {
  for (const int columns : {32, 64, 320}) {
    for (const int chunks : {1, 3, 20}) {
      Problem problem{.rows = 8 * 250 * 250,
                      .height = 250,
                      .width = 250,
                      .filter = {9, 2, 2},
                      .columns = columns,
                      .steps = 9 * chunks};
      const std::vector<Tile> tiles = candidate_tiles(problem, hopper_with(132));
      EXPECT_TRUE(tiles[0].patches) << columns << " columns, " << chunks << " chunks";
      for (const Tile& tile : tiles) {
        ASSERT_LE(tile.shared_bytes(problem), 232448);
        ASSERT_LE(tile.stages + tile.weight_stages, 24) << "both rings share one set of barriers";
      }
      problem.height = 1;
      problem.width = 250 * 250;
      EXPECT_EQ(std::ranges::count(candidate_tiles(problem, hopper_with(132)), true, &Tile::patches), 0);
    }
  }
}

TEST(HopperTiles, AFewDeepRowsSplitKAndALargeProductIsPersistent) {
  EXPECT_GT(candidate_tiles({.rows = 49, .columns = 512, .steps = 72}, hopper_with(132))[0].split, 1);
  const Tile large = candidate_tiles({.rows = 8192, .columns = 8192, .steps = 128}, hopper_with(132))[0];
  EXPECT_TRUE(large.staged);
  EXPECT_GE(large.rows() * large.columns, 128 * 192);
}

}  // namespace
}  // namespace kiln::cuda::hopper
