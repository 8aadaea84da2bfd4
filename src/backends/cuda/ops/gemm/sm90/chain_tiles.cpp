#include "backends/cuda/ops/gemm/sm90/chain_tiles.hpp"

#include <algorithm>

#include "backends/cuda/ops/gemm/sm90/parameters.cuh"
#include "support/format.hpp"
#include "support/numeric.hpp"

namespace kiln::cuda::hopper {
namespace {

constexpr int kWidestTile = 256, kMostBodySteps = 6;
/// What a multiplying thread needs besides its sums.
constexpr int kEpilogueRegisters = 40;

/// As ChainBlock has them on the device.
struct ChainSizes {
  explicit ChainSizes(const Chain& chain) {
    const Problem& body = chain.body().problem;
    const int chunk = chain.tile(Chain::kBody, 1).columns;
    chunks = static_cast<int>(ceil_div(body.columns, chunk));
    chained_steps = chain.head() ? chain.body().steps(chain.body().terms[0]) : 0;
    held_steps = body.steps - chained_steps;
    input_row_bytes = held_steps > 0 ? body.step_bytes : 0;
    weight_bytes = body.steps * chunk * body.step_bytes;
    table_bytes = chunks * chunk * 4 * body.constants;
    weight_loads = chunks;
    sum_registers = body.sum_sets * chunk / 2;
    for (const Chain::Role role : {Chain::kTail, Chain::kHead}) {
      if (!chain.gemms[role]) continue;
      const Problem& gemm = chain.gemms[role]->problem;
      const int columns = chain.tile(role, 1).columns, registers = gemm.sum_sets * columns / 2;
      weight_bytes = std::max(weight_bytes, columns * gemm.step_bytes);
      table_bytes += columns * 4 * gemm.constants;
      weight_loads += gemm.steps;
      sum_registers = role == Chain::kTail ? sum_registers + registers : std::max(sum_registers, registers);
      if (role == Chain::kHead) input_row_bytes = std::max(input_row_bytes, gemm.step_bytes);
    }
  }

  int chunks, chained_steps, held_steps;
  int input_row_bytes, weight_bytes;  ///< Of a slot.
  int table_bytes;
  int weight_loads;  ///< For each tile.
  int sum_registers;
};

/// The slots beyond which a ring gains nothing.
struct RingDepths {
  int inputs, weights, boxes;
};

/// Grows whichever ring is furthest from its depth, while there is room.
ChainTile with_deeper_rings(ChainTile tile, const RingDepths& depths, const Chain& chain, int room) {
  std::vector<std::pair<int*, int>> rings = {{&tile.input_slots, depths.inputs}, {&tile.box_slots, depths.boxes}};
  if (!tile.keeps_weights) rings.emplace_back(&tile.weight_slots, depths.weights);
  while (!rings.empty()) {
    const auto ring = std::ranges::min_element(
        rings, {}, [](const auto& entry) { return static_cast<double>(*entry.first) / entry.second; });
    if (++*ring->first <= ring->second && tile.shared_bytes(chain) <= room) continue;
    --*ring->first;
    rings.erase(ring);
  }
  return tile;
}

bool is_plain_gemm(const Plan& plan) {
  const auto is_plain = [](const Term& term) { return term.weights && term.groups == 1 && term.repack.empty(); };
  return std::ranges::all_of(plan.terms, is_plain) && plan.pixels == 1 && !plan.problem.ragged;
}

}  // namespace

Tile Chain::tile(Role role, int warpgroups) const {
  const Problem& problem = gemms[role]->problem;
  const int box = kChainBoxBytes / problem.out_bytes;
  const std::int64_t columns = role == kHead   ? problem.columns
                               : role == kBody ? box
                                               : round_up(problem.columns, std::max(box, 64));
  return {.columns = static_cast<int>(columns), .warpgroups = warpgroups, .staged = true};
}

int ChainTile::shared_bytes(const Chain& chain) const {
  const ChainSizes sizes(chain);
  const int row_bytes = sizes.chained_steps * chain.body().problem.step_bytes + box_slots * kChainBoxBytes +
                        input_slots * sizes.input_row_bytes;
  return rows() * row_bytes + weight_slots * sizes.weight_bytes + sizes.table_bytes + kChainBarrierBytes;
}

std::string to_string(const ChainTile& tile) {
  return format("{}i{}w{}b{}{}", tile.rows(), tile.input_slots, tile.weight_slots, tile.box_slots,
                tile.keeps_weights ? "r" : "");
}

std::string_view objection_to_chain(const Chain& chain, const DeviceProperties& device) {
  for (const Chain::Role role : Chain::kRoles) {
    const Plan* gemm = chain.gemms[role];
    if (!gemm) continue;
    if (!is_plain_gemm(*gemm))
      return "one of them has groups, a batch of weights, or rows that bulk copies cannot move";
    if (chain.tile(role, 1).columns > kWidestTile) return "a result is wider than one tile";
    const Plan* before = role == Chain::kHead ? nullptr : chain.gemms[role - 1];
    if (!before) continue;
    if (!gemm->terms[0].is_matrix || gemm->reads_concat()) return "the second is not pointwise";
    // A layer reports one precision.
    if (gemm->input_type != before->input_type && !(is_8bit(gemm->input_type) && is_8bit(before->input_type)))
      return "they multiply in different precisions";
    if (gemm->input_type == DType::kFloat32) return "only a bulk copy rounds its operand to TF32";
    const int step_bytes = role == Chain::kTail ? kChainBoxBytes : gemm->problem.step_bytes;
    if (before->channels() * gemm->element_bytes() % step_bytes != 0) return "its result does not fill whole K steps";
  }
  if (const Plan* head = chain.head()) {
    if (head->problem.has_residual) return "it has a residual";
    if (head->problem.columns > 128 && head->problem.columns % 64 != 0) return "no tile is as wide as its result";
  }
  if (chain.tail() && chain.tail()->terms.size() > 1) return "the second has a shortcut";
  const bool fits = chain.body().problem.steps <= kMostBodySteps && !candidate_tiles(chain, 1, device).empty();
  return fits ? "" : "their operands do not fit in shared memory together";
}

double estimate_microseconds(const ChainTile& tile, const Chain& chain, std::int64_t rows,
                             const DeviceProperties& device) {
  constexpr double kCycles = 1750;       // In a microsecond.
  constexpr double kIntake = 55e3;       // Bytes that an SM takes in from L2 in a microsecond while all do.
  constexpr double kChunkLatency = 350;  // Cycles from a chunk's last store to the next one's sums.
  constexpr double kRefill = 0.8;        // Microseconds from a slot's release until it is full again.
  const ChainSizes sizes(chain);
  // For one warpgroup, in cycles, and in bytes for each row.
  double multiply = 0, epilogue = 0, weights = 0, fetched = 0, in_memory = 0;
  for (const Chain::Role role : Chain::kRoles) {
    if (!chain.gemms[role]) continue;
    const Problem& gemm = chain.gemms[role]->problem;
    const double columns = chain.tile(role, 1).columns, repeats = role == Chain::kBody ? sizes.chunks : 1;
    const double depth = gemm.steps * gemm.step_bytes, result = gemm.columns * gemm.out_bytes;
    multiply += repeats * depth / 32 * std::max(columns / 2, (64 + columns) / 4);
    epilogue += repeats * columns / 2 * (gemm.epilogue_length + 4);
    weights += gemm.columns * depth;
    fetched += gemm.has_residual * result + (role == Chain::kHead ? depth : 0);
    in_memory += (gemm.has_residual + (role == Chain::kTail || (role == Chain::kBody && chain.stores_body))) * result;
    if (role == Chain::kHead) in_memory += chain.head()->chunks(chain.head()->terms[0]) * gemm.step_bytes;
  }
  const double held = sizes.held_steps * chain.body().problem.step_bytes;
  const double intake = ((fetched + held) * tile.rows() + (tile.keeps_weights ? 0 : weights)) / kIntake;
  const double busy = (tile.warpgroups * (multiply + 1.5 * epilogue) + (sizes.chunks + 2) * kChunkLatency) / kCycles;
  const int input_loads = sizes.held_steps + (chain.head() ? chain.head()->problem.steps : 0);
  const double starved =
      kRefill * std::max({tile.keeps_weights ? 0 : 1.0 * sizes.weight_loads / (tile.weight_slots - 1),
                          1.0 * input_loads / (tile.input_slots + 1 - std::max(sizes.held_steps, 1)),
                          (1.0 + chain.body().problem.has_residual) * sizes.chunks / tile.box_slots});
  const auto rounds = static_cast<double>(ceil_div(ceil_div(rows, tile.rows()), device.sm_count));
  const double each = std::max({intake, busy, starved}) + 0.1 * (intake + busy + starved);
  const double memory = memory_microseconds((in_memory + held) * static_cast<double>(rows));
  return 1.5 + std::max(rounds * each, memory) + 0.1 * std::min(rounds * each, memory);
}

std::vector<ChainTile> candidate_tiles(const Chain& chain, std::int64_t rows, const DeviceProperties& device) {
  const ChainSizes sizes(chain);
  const int streamed = chain.head() ? 1 : 0, least_inputs = std::max(sizes.held_steps, 2 * streamed);
  const int boxes = chain.body().problem.has_residual ? kMaxChainBoxes : 4, inputs = 2 * sizes.held_steps;
  const RingDepths depths[] = {{inputs + 6 * streamed + 1, 4 + 2 * streamed, boxes},
                               {inputs + 10 * streamed, 6 + 4 * streamed, boxes / 2 + 1},
                               {sizes.held_steps + 3 * streamed + 1, 3 + streamed, boxes}};
  std::vector<ChainTile> tiles;
  const std::int64_t most_warpgroups = std::clamp<std::int64_t>(ceil_div(rows, 64 * device.sm_count), 1, 3);
  for (int warpgroups = 1; warpgroups <= most_warpgroups; ++warpgroups) {
    if (sizes.sum_registers + kEpilogueRegisters > chain_registers(warpgroups)) continue;
    for (const bool keeps : {true, false}) {
      const ChainTile least{warpgroups, least_inputs, keeps ? sizes.weight_loads : 2, 2, keeps};
      if (least.weight_slots > kMaxStages || least.shared_bytes(chain) > device.shared_per_block) continue;
      for (const RingDepths& depth : depths) {
        const ChainTile tile = with_deeper_rings(least, depth, chain, device.shared_per_block);
        if (std::ranges::count(tiles, tile) == 0) tiles.push_back(tile);
      }
    }
  }
  std::ranges::stable_sort(tiles, {},
                           [&](const ChainTile& tile) { return estimate_microseconds(tile, chain, rows, device); });
  return tiles;
}

}  // namespace kiln::cuda::hopper
