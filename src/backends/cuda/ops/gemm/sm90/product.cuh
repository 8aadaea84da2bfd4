// Implicit-GEMM convolution and matrix product for Hopper, channels last.
//
//   output[m][n] = epilogue(sum over k of input[m][k] * weights[n][k], ...)
//
// m is an output pixel. k runs over filter rows, filter columns and channels, and then over those of a second term,
// which is how a shortcut joins the same product. Shapes are run-time values. The host defines, beyond what
// instructions.cuh and epilogue.cuh ask for:
//   kColumns               of a tile: 32, 64, 96, 128, 192 or 256
//   kWarpgroups, kSlabs    a tile has 64 * kWarpgroups * kSlabs rows
//   kStepBytes             of K in a pipeline stage, which is also the swizzle's width: 64 or 128
//   kStaged                false: one tile a block, stored from registers. true: persistent, stored in bulk
//   kTeams                 if staged: with 2, two sets of warpgroups take turns, so that epilogue and product overlap
//   kSplit                 if not staged: a cluster of this many blocks shares one tile's K range
//   kRagged                if not staged: rows are not aligned for vectors
//   kSumSets               with 2, the second term has sums of its own, as integers with another scale need
//   kBatched               if not staged: the weights are a second input, and each matrix of the batch has its own
//   kLeftTransposed, kRightTransposed    if batched: K is not that operand's contiguous axis
//   kInBytes, kGroup, kBoxBytes, kTerms, kHasResidual, kBlocksPerSm
#pragma once

#include "ops/gemm/sm90/epilogue.cuh"

constexpr int kRows = 64 * kWarpgroups * kSlabs, kWarps = 4 * kWarpgroups, kThreads = 32 * (kWarps * kTeams + 2);
constexpr int kInputBytes = kRows * kStepBytes, kWeightBytes = kColumns * kStepBytes;
constexpr int kStepChannels = kStepBytes / kInBytes, kPieces = kColumns / 32;
constexpr int kTableBytes = kColumns * 4 * kConstants, kTileBytes = kStaged ? kRows * kColumns * kOutBytes : 0;
constexpr int kBoxColumns = kBoxBytes / kOutBytes;
// A unit is one piece of eight rows: 1 KiB of sums. Split-K deals the units out among the cluster's blocks.
constexpr int kWarpUnits = kSlabs * kPieces * 2, kUnits = kWarps * kWarpUnits;
constexpr int kSlots = (kUnits + kSplit - 1) / kSplit, kInboxBytes = kSplit > 1 ? kSplit *kSlots * 1024 : 0;
// The units that a warp stores from registers: its own, or those that split-K dealt it.
constexpr int kOwnUnits = kStaged ? 1 : (kSlots + kWarps - 1) / kWarps;

using Sums = Sum[kSumSets * kSlabs][kColumns / 2];

// Input ring | weight ring | output ring or split-K inbox | table ring | barriers.
extern __shared__ __align__(1024) char shared[];

// A block's share of the work and of its memory.
struct Block {
  const ProductParameters& p;
  u32 base = __cvta_generic_to_shared(shared);
  bool keeps_weights = kStaged && p.keeps_weights;
  int weights_at = p.stages * kInputBytes, output_at = weights_at + (keeps_weights ? p.steps : p.stages) * kWeightBytes;
  int table_at = output_at + p.output_buffers * kTileBytes + kInboxBytes;
  u32 full = base + table_at + p.output_buffers * kTableBytes, empty = full + 8 * kMaxStages;
  u32 ready = empty + 8 * kMaxStages, done = ready + 8 * kMaxOutputBuffers;
  u32 turn = done + 8 * kMaxOutputBuffers, inbox = turn + 16;
  int rank = blockIdx.x % kSplit, first_tile = blockIdx.x / kSplit;
  int tiles = kStaged ? (p.tiles - first_tile + gridDim.x - 1) / gridDim.x : 1;
  int first_step = rank * p.steps / kSplit, steps = (rank + 1) * p.steps / kSplit - first_step;

  // {packed column, row} of the block's `round`th tile.
  DEV int2 origin(int round) const {
    u32 tile = first_tile + round * gridDim.x;
    if (p.reverse) tile = p.tiles - 1 - tile;
    const u32 down = tile / p.tiles_across, matrix_tiles = (p.width + kRows - 1) / kRows;
    const int row = kBatched ? down / matrix_tiles * p.width + down % matrix_tiles * kRows : down * kRows;
    return make_int2(tile % p.tiles_across * kColumns, row);
  }
  // Rows of a tile from here on are not its to store.
  DEV int end_row(int2 at) const { return kBatched ? (u32(at.y) / p.width + 1) * p.width : p.rows; }
  DEV const char* weights(int step, int column) const {
    return p.weights + (u64(step) * p.packed_columns + column) * kStepBytes;
  }
  DEV u32 weight_slot(int stage, int step) const {
    return base + weights_at + (keeps_weights ? step : stage) * kWeightBytes;
  }
  DEV int weight_bytes(int column) const { return min(kColumns, p.packed_columns - column) * kStepBytes; }
};

// Where the next K step of a tile lies in the input.
struct Cursor {
  const TensorMap* map;
  Walk walk;
  int x, y, first_channel, channel, end_channel, dx, dy;

  DEV void enter(const ProductParameters& p, bool second, int out_x, int out_y) {
    map = &p.input_maps[second];
    walk = second ? p.walks[1] : p.walks[0];
    x = out_x * walk.stride_x - walk.pad_x;
    y = out_y * walk.stride_y - walk.pad_y;
    channel = first_channel;
    end_channel = first_channel + walk.chunks * kStepChannels;
    dx = dy = 0;
  }
  DEV void skip(u32 steps) {
    const u32 tap = steps / walk.chunks;
    channel += (steps - tap * walk.chunks) * kStepChannels;
    dx = tap % walk.taps_x * walk.dilation_x;
    dy = tap / walk.taps_x * walk.dilation_y;
  }
  DEV void advance() {
    if ((channel += kStepChannels) != end_channel) return;
    channel = first_channel;
    if ((dx += walk.dilation_x) == walk.taps_x * walk.dilation_x) dx = 0, dy += walk.dilation_y;
  }
};

// One thread keeps the operand ring full, across tiles.
DEV void load_operands(const Block& b) {
  const ProductParameters& p = b.p;
  UNROLL
  for (int term = 0; term < kTerms; ++term) prefetch_map(p.input_maps[term]);
  int stage = 0, parity = 1;
  for (int round = 0; round < b.tiles; ++round) {
    const int2 at = b.origin(round);
    const char* weights = b.weights(b.first_step, at.x);
    const bool has_weights = b.keeps_weights && round > 0;
    const int weight_bytes = has_weights ? 0 : b.weight_bytes(at.x);
    const auto load_weights = [&](int slot, int step) {
      barrier_expect(b.full + 8 * slot, kInputBytes + weight_bytes);
      if (!has_weights) load_bytes(b.weight_slot(slot, step), weights, weight_bytes, b.full + 8 * slot);
      weights += p.packed_columns * kStepBytes;
    };
    const int ahead = round == 0 ? min(b.steps, p.stages) : 0;
    NO_UNROLL
    for (int slot = 0; slot < ahead; ++slot) load_weights(slot, slot);  // They do not depend on the previous kernel.

    const u32 line = u32(at.y) / p.width, out_x = at.y - line * p.width;
    const u32 image = line / p.height, out_y = line - image * p.height;
    const bool starts_second = kSplit > 1 && kTerms > 1 && b.first_step >= p.first_term_steps;
    Cursor c;
    c.first_channel = p.group_inputs ? u32(at.x) / p.group_outputs * p.group_inputs : 0;
    c.enter(p, starts_second, out_x, out_y);
    if (kSplit > 1) c.skip(b.first_step - (starts_second ? p.first_term_steps : 0));
    const auto load_input = [&](int step) {
      const u32 to = b.base + stage * kInputBytes, barrier = b.full + 8 * stage;
      if (c.walk.im2col) {
        load_im2col(to, *c.map, c.channel, c.x, c.y, image, c.dx, c.dy, barrier);
      } else {
        load_tile(to, *c.map, c.channel, at.y, barrier);
      }
      c.advance();
      if (kTerms > 1 && step + 1 == p.first_term_steps) c.enter(p, true, out_x, out_y);
      if (++stage == p.stages) stage = 0, parity ^= 1;
    };
    int step = b.first_step;
    if (round == 0) {
      // Has the divisions done before the wait.
      asm volatile("" ::"r"(c.x), "r"(c.y), "r"(image), "r"(c.channel), "r"(c.dx), "r"(c.dy));
      wait_for_previous_kernel();
      NO_UNROLL
      for (; step < b.first_step + ahead; ++step) load_input(step);
    }
    NO_UNROLL
    for (; step < b.first_step + b.steps; ++step) {
      barrier_wait(b.empty + 8 * stage, parity);
      load_weights(stage, step);
      load_input(step);
    }
  }
}

// `load_operands` for a batch of products.
DEV void load_matrices(const Block& b) {
  const ProductParameters& p = b.p;
  const int2 at = b.origin(0);
  const u32 matrix = u32(at.y) / p.width, outer = matrix / p.height, inner = matrix % p.height;
  prefetch_map(p.input_maps[0]);
  prefetch_map(p.input_maps[1]);
  wait_for_previous_kernel();
  NO_UNROLL
  for (int step = 0, stage = 0, parity = 1; step < b.steps; ++step) {
    const int depth = (b.first_step + step) * kStepChannels;
    const auto load = [&](int side, bool transposed, u32 to, int first, int count) {
      UNROLL
      for (int i = 0; i < (transposed ? count : 1); i += 64) {
        load_batch_tile(to + i * kStepBytes, p.input_maps[side], transposed ? first + i : depth,
                        transposed ? depth : first, inner * p.batch_steps[side][1], outer * p.batch_steps[side][0],
                        b.full + 8 * stage);
      }
    };
    barrier_wait(b.empty + 8 * stage, parity);
    barrier_expect(b.full + 8 * stage, kInputBytes + kWeightBytes);
    load(0, kLeftTransposed, b.base + stage * kInputBytes, at.y - matrix * p.width, kRows);
    load(1, kRightTransposed, b.weight_slot(stage, step), at.x, kColumns);
    if (++stage == p.stages) stage = 0, parity ^= 1;
  }
}

// One thread brings the table and the residual in, and sends finished tiles out.
DEV void move_tiles(const Block& b) {
  const ProductParameters& p = b.p;
  const auto box = [&](int buffer, int column) {
    return b.base + b.output_at + buffer * kTileBytes + column * kRows * kOutBytes;
  };
  const auto fill = [&](int round, int buffer) {
    const int2 at = b.origin(round);
    const u32 ready = b.ready + 8 * buffer;
    barrier_expect(ready, kTableBytes + kHasResidual * kTileBytes);
    load_bytes(b.base + b.table_at + buffer * kTableBytes, p.table + at.x * 4 * kConstants, kTableBytes, ready);
    if (!kStaged || !kHasResidual) return;
    UNROLL
    for (int i = 0; i < kColumns; i += kBoxColumns) load_tile(box(buffer, i), p.residual_map, at.x + i, at.y, ready);
  };
  if (!kStaged) {
    fill(0, 0);
    if (kSplit > 1) barrier_expect(b.inbox, (kUnits - b.rank + kSplit - 1) / kSplit * kSplit * 1024);
    if (kBatched) return;
    // Weights that overflow the ring go to L2; the tiles of one column share that job.
    const int2 at = b.origin(0);
    for (int step = p.stages + at.y / kRows; step < b.steps; step += (p.rows + kRows - 1) / kRows) {
      prefetch_to_l2(b.weights(b.first_step + step, at.x), b.weight_bytes(at.x));
    }
    return;
  }
  prefetch_map(p.output_map);
  if (kHasResidual) prefetch_map(p.residual_map);
  wait_for_previous_kernel();
  for (int round = 0; round < min(b.tiles, p.output_buffers); ++round) fill(round, round);
  for (int round = 0, buffer = 0, parity = 0; round < b.tiles; ++round) {
    const int2 at = b.origin(round);
    barrier_wait(b.done + 8 * buffer, parity);
    UNROLL
    for (int i = 0; i < kColumns; i += kBoxColumns) store_tile(p.output_map, at.x + i, at.y, box(buffer, i));
    asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
    if (round + p.output_buffers < b.tiles) fill(round + p.output_buffers, buffer);
    if (++buffer == p.output_buffers) buffer = 0, parity ^= 1;
  }
}

// Unit u of a warp is piece u / 2 % kPieces of this row of the tile.
DEV int unit_row(int warp, int unit) {
  return (warp / 4 * kSlabs + unit / 2 / kPieces) * 64 + warp % 4 * 16 + unit % 2 * 8 + threadIdx.x % 32 / 4;
}

DEV FourSums gather(const Sums& sums, int unit, int half, int set = 0) {
  const Sum* d = sums[set * kSlabs + unit / 2 / kPieces] + unit / 2 % kPieces * 16 + 8 * half + unit % 2 * 2;
  return {d[0], d[1], d[4], d[5]};
}

DEV void multiply(const Block& b, Sums& sums, int round, int team, int warp) {
  const bool first_lane = threadIdx.x % 32 == 0;
  const u32 before = kStaged ? round * b.steps : 0;  // K steps that earlier tiles put through the ring.
  int stage = kStaged ? before % b.p.stages : 0, parity = kStaged ? before / b.p.stages & 1 : 0, previous = 0;
  UNROLL
  for (int slab = 0; slab < kSumSets * kSlabs; ++slab) pin(sums[slab]);
  // A parity cannot tell phases two apart, so a team may not look at the ring before its turn.
  if (kTeams > 1) barrier_wait(b.turn + 8 * team, (round / 2 + team + 1) & 1);
  int step = 0;
  const auto multiply_step = [&](int set) {
    const u64 input = operand_descriptor<kStepBytes, kLeftTransposed>(b.base + stage * kInputBytes +
                                                                      warp / 4 * kSlabs * 64 * kStepBytes);
    const u64 weights = operand_descriptor<kStepBytes, kRightTransposed>(b.weight_slot(stage, step));
    barrier_wait(b.full + 8 * stage, parity);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
    UNROLL
    for (int i = 0; i < kStepBytes / 32; ++i) {
      UNROLL
      for (int slab = 0; slab < kSlabs; ++slab) {
        multiply_add(sums[set * kSlabs + slab], input + slab * 4 * kStepBytes + i * kDescriptorStep<kLeftTransposed>,
                     weights + i * kDescriptorStep<kRightTransposed>);
      }
    }
    asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1;" ::: "memory");
    if (step && first_lane) barrier_arrive(b.empty + 8 * previous);
    previous = stage;
    if (++stage == b.p.stages) stage = 0, parity ^= 1;
  };
  UNROLL
  for (int set = 0; set < kSumSets; ++set) {
    NO_UNROLL
    do {
      multiply_step(set);
    } while (++step < (set + 1 < kSumSets ? b.p.first_term_steps : b.steps));
  }
  if (kTeams > 1 && first_lane) barrier_arrive(b.turn + 8 * (1 - team));
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  UNROLL
  for (int slab = 0; slab < kSumSets * kSlabs; ++slab) pin(sums[slab]);
  if (kStaged && first_lane) barrier_arrive(b.empty + 8 * previous);
}

// Does for a batch what the order of packed weights does: the four threads of a row trade pairs of sums, until each
// has eight neighbouring channels of every piece.
DEV void trade_sums(Sums& sums) {
  UNROLL
  for (int bit = 1; bit <= 2; bit *= 2) {
    const bool upper = threadIdx.x & bit;
    UNROLL
    for (int i = 0; i < kColumns / 2; ++i) {
      if (i / 4 & bit) continue;
      Sum &low = sums[0][i], &high = sums[0][i + 4 * bit];
      const Sum received = __shfl_xor_sync(~0u, upper ? low : high, bit);
      low = upper ? received : low;
      high = upper ? high : received;
    }
  }
}

// Turns the residual tile in shared memory into the output tile, which `move_tiles` stores.
DEV void finish_staged(const Block& b, const Sums& sums, int round, int warp) {
  const int lane = threadIdx.x % 32, quarter = lane % 4, buffer = u32(round) % b.p.output_buffers;
  const int swizzle = kBoxBytes == 128 ? lane / 4 * 16 : 0;
  const int2 at = b.origin(round);
  using Chunk = Either<kOutBytes == 1, uint2, uint4>;
  constexpr int kChunks = sizeof(Piece) / sizeof(Chunk);
  Faults faults;
  barrier_wait(b.ready + 8 * buffer, u32(round) / b.p.output_buffers & 1);
  UNROLL
  for (int piece = 0; piece < kPieces; ++piece) {
    const u32 channel = first_channel(piece, quarter, kGroup);
    const int box = first_channel(piece, 0, kGroup) / kBoxColumns;
    char* const tile = shared + b.output_at + buffer * kTileBytes + box * kRows * kBoxBytes;
    const auto unit = [&](int j) { return (j / 2 * kPieces + piece) * 2 + j % 2; };
    const auto cell = [&](int j, int chunk) -> Chunk& {
      const int byte = (channel - box * kBoxColumns) * kOutBytes + 16 * chunk;
      return *reinterpret_cast<Chunk*>(tile + unit_row(warp, unit(j)) * kBoxBytes + (byte ^ swizzle));
    };
    Piece io[2 * kSlabs] = {};
    UNROLL
    for (int i = 0; i < 2 * kSlabs * kChunks * kHasResidual; ++i) {
      reinterpret_cast<Chunk*>(io)[i] = cell(i / kChunks, i % kChunks);
    }
    UNROLL
    for (int half = 0; half < 2; ++half) {
      const Constants constants = load_constants(shared + b.table_at + buffer * kTableBytes, piece, half, quarter);
      UNROLL
      for (int j = 0; j < 2 * kSlabs; ++j) {
        finish(b.p, io[j], half, gather(sums, unit(j), half), gather(sums, unit(j), half, kSumSets - 1), constants,
               at.y + unit_row(warp, unit(j)), b.p.rows, at.x + channel, faults);
      }
    }
    UNROLL
    for (int i = 0; i < 2 * kSlabs * kChunks; ++i) cell(i / kChunks, i % kChunks) = reinterpret_cast<Chunk*>(io)[i];
  }
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  // Every lane arrives: racecheck does not see one lane's arrival as covering the reads of the others.
  barrier_arrive(b.done + 8 * buffer);
  faults.report(b.p.fault_sink);
}

// Unit `i` of those that a warp stores from registers.
struct OwnUnit {
  int id, piece, row, channel;
  bool inside;

  DEV OwnUnit(const Block& b, int2 at, int warp, int i) {
    id = (warp + i * kWarps) * kSplit + b.rank;
    piece = (kSplit > 1 ? id : i) / 2 % kPieces;
    row = at.y + (kSplit > 1 ? unit_row(id / kWarpUnits, id % kWarpUnits) : unit_row(warp, i));
    channel = first_channel(u32(at.x) / 32 + piece, threadIdx.x % 4, kGroup);
    inside = row < b.end_row(at) && channel < b.p.channels && (kSplit == 1 || id < kUnits);
  }

  DEV void copy(const ProductParameters& p, void* to, const void* from) const {
    if (!inside) return;
    if constexpr (kRagged) {
      using Element = Either<kOutBytes == 1, u8, Either<kOutBytes == 2, u16, u32>>;
      UNROLL
      for (int i = 0; i < 8; ++i) {
        if (channel + i < p.channels) static_cast<Element*>(to)[i] = static_cast<const Element*>(from)[i];
      }
    } else {
      *static_cast<Piece*>(to) = *static_cast<const Piece*>(from);
    }
  }
};

DEV void finish_direct(const Block& b, const Sums& sums, Piece (&io)[kOwnUnits], int2 at, int warp) {
  const int lane = threadIdx.x % 32;
  if constexpr (kSplit > 1) {  // Partial sums go to their owners; the data itself signals the barrier.
    // Every inbox is open. No sooner: racecheck holds this wait until the loader has left, which waits for the
    // products.
    asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
    UNROLL
    for (int i = 0; i < 2 * kWarpUnits; ++i) {
      const u32 id = warp * kWarpUnits + i / 2, slot = id / kSplit * kSplit + b.rank;
      const FourSums part = gather(sums, i / 2, i % 2);
      send_to_block(id % kSplit, b.base + b.output_at + slot * 1024 + i % 2 * 512 + lane * 16, b.inbox,
                    reinterpret_cast<const u32*>(part.at));
    }
    barrier_wait(b.inbox, 0);
  }
  Faults faults;
  UNROLL
  for (int i = 0; i < kOwnUnits; ++i) {
    const OwnUnit unit(b, at, warp, i);
    if (kSplit > 1 && unit.id >= kUnits) break;
    UNROLL
    for (int half = 0; half < 2; ++half) {
      const char* slots = shared + b.output_at + (warp + i * kWarps) * kSplit * 1024 + 512 * half;
      const FourSums* parts = reinterpret_cast<const FourSums*>(slots) + lane;
      FourSums total = kSplit > 1 ? parts[0] : gather(sums, i, half);
      UNROLL
      for (int j = 1; j < kSplit; ++j) {
        const FourSums more = parts[64 * j];
        UNROLL
        for (int v = 0; v < 4; ++v) total.at[v] += more.at[v];
      }
      const Constants constants = load_constants(shared + b.table_at, unit.piece, half, lane % 4);
      finish(b.p, io[i], half, total, kSumSets > 1 ? gather(sums, i, half, kSumSets - 1) : total, constants, unit.row,
             b.end_row(at), unit.channel, faults);
    }
    unit.copy(b.p, b.p.output + unit.row * b.p.output_pitch + unit.channel * kOutBytes, &io[i]);
  }
  faults.report(b.p.fault_sink);
}

DEV void compute_tiles(const Block& b, int team, int warp) {
  const int2 at = b.origin(0);
  if (!kStaged) barrier_wait(b.ready, 0);
  asm volatile("" ::"r"(at.x), "r"(at.y));
  wait_for_previous_kernel();
  release_next_kernel();
  Piece io[kOwnUnits] = {};
  if constexpr (!kStaged && kHasResidual) {
    UNROLL
    for (int i = 0; i < kOwnUnits; ++i) {
      const OwnUnit unit(b, at, warp, i);
      unit.copy(b.p, &io[i], b.p.residual + unit.row * b.p.residual_pitch + unit.channel * kOutBytes);
    }
  }
  for (int round = team; round < b.tiles; round += kTeams) {
    Sums sums = {};  // Left undefined, they would stay live through the epilogue and spill.
    multiply(b, sums, round, team, warp);
    if constexpr (kBatched) trade_sums(sums);
    if constexpr (kStaged) {
      finish_staged(b, sums, round, warp);
    } else {
      finish_direct(b, sums, io, at, warp);
    }
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    hopper_product(const __grid_constant__ ProductParameters p) {
  const Block b{p};
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  if (warp == 0) {
    if (lane < p.stages) barrier_init(b.full + 8 * lane, 1), barrier_init(b.empty + 8 * lane, kWarps);
    if (lane < p.output_buffers) barrier_init(b.ready + 8 * lane, 1), barrier_init(b.done + 8 * lane, 32 * kWarps);
    if (kTeams > 1 && lane < 2) barrier_init(b.turn + 8 * lane, kWarps);
    if (kSplit > 1 && lane == 0) barrier_init(b.inbox, 1);
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  __syncthreads();
  if (kSplit > 1) asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");

  if (warp < kWarps * kTeams) {
    compute_tiles(b, kTeams > 1 ? warp / kWarps : 0, u32(warp) % kWarps);
  } else if (warp == kWarps * kTeams) {
    if (elect()) kBatched ? load_matrices(b) : load_operands(b);
  } else {
    if (elect()) move_tiles(b);
  }
}
