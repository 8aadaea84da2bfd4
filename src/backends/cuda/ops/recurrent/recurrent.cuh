// An RNN, GRU or LSTM over a whole sequence, with the recurrent weights in registers.
//
// A job is one direction of up to 8 sequences, and a team of blocks does it. Each block owns kUnits hidden units, and
// its warps split the sum over the previous hidden state. Blocks hand that state to each other through a mailbox in
// the workspace, which has a row for every step. Phase 0 marks each word of it as empty, so in phase 1 the data is its
// own signal, and a step costs one trip through the L2 cache and no barrier between blocks.
#pragma once

#include "device/mma.cuh"
#include "device/prelude.cuh"

template <class C>
struct Recurrent : Bounds<256, C::kPhase == 1 ? 1 : 0> {
  using T = typename C::T;
  static constexpr int kHidden = C::kHidden, kGates = C::kGates, kUnits = C::kUnits;
  static constexpr int kWarps = 8, kThreads = 32 * kWarps, kSequences = 8;
  static constexpr int kPaddedHidden = divide_up(kHidden, 32) * 32;
  static constexpr int kVector = 16 / sizeof(T);
  static constexpr int kRowVectors = kPaddedHidden / kVector;
  /// A NaN that no block sends.
  static constexpr u32 kEmpty = ~0u;

  /// Four lanes read one chunk of a sequence's hidden state, and the chunks go round the warps.
  static constexpr int kChunks = kRowVectors / 4, kWarpChunks = divide_up(kChunks, kWarps);
  static constexpr int kTileRows = kIsHalf<T> ? 16 : 32, kTiles = divide_up(kGates * kUnits, kTileRows);
  static constexpr int kTeamBlocks = kPaddedHidden / kUnits;

  /// One warp's share of the sums, by sequence and by gate and unit. The padding spreads them over the banks.
  using Sums = f32[kSequences][kTiles * kTileRows + 4];
  struct Vector {
    u32 words[4];
  };

  static DEV int warp_index() { return threadIdx.x / 32; }
  static DEV int lane_index() { return threadIdx.x % 32; }
  static DEV int chunk_index(int own) { return own * kWarps + warp_index(); }

  /// Vector `index` of the block's row `row`, with zeros for padding.
  static DEV Vector load_weights(const T* weights, int first_unit, int row, int index) {
    const int gate = row / kUnits, unit = first_unit + row % kUnits, column = index * kVector;
    Vec<T, kVector> values = {};
    if (gate < kGates && unit < kHidden && column < kHidden) {
      const T* from = weights + (gate * kHidden + unit) * kHidden + column;
      if constexpr (kHidden % kVector == 0) {
        values = load_raw<kVector>(from);
      } else {
        UNROLL
        for (int i = 0; i < kVector; ++i) {
          if (column + i < kHidden) values.at[i] = from[i];
        }
      }
    }
    Vector vector;
    memcpy(&vector, &values, sizeof vector);
    return vector;
  }

  /// For 16-bit floats. The order of terms does not matter, so a lane's vector serves as its part of two instructions.
  struct TensorCoreWeights {
    Vector held[kTiles][kWarpChunks][2];

    DEV void load(const T* weights, int first_unit) {
      UNROLL
      for (int tile = 0; tile < kTiles; ++tile) {
        UNROLL
        for (int i = 0; i < 2 * kWarpChunks; ++i) {
          const int row = tile * 16 + i % 2 * 8 + lane_index() / 4;
          held[tile][i / 2][i % 2] = load_weights(weights, first_unit, row, chunk_index(i / 2) * 4 + lane_index() % 4);
        }
      }
    }

    DEV void multiply(const Vector (&h)[kWarpChunks], int /*sequences*/, Sums& sums) const {
      f32 totals[kTiles][4] = {};
      UNROLL
      for (int i = 0; i < 2 * kWarpChunks; ++i) {
        UNROLL
        for (int tile = 0; tile < kTiles; ++tile) {
          const u32* upper = held[tile][i / 2][0].words + i % 2 * 2;
          const u32* lower = held[tile][i / 2][1].words + i % 2 * 2;
          const u32 a[4] = {upper[0], lower[0], upper[1], lower[1]};
          mma<T, T>(totals[tile], a, h[i / 2].words + i % 2 * 2);
        }
      }
      UNROLL
      for (int i = 0; i < 4 * kTiles; ++i) {
        sums[lane_index() % 4 * 2 + i % 2][i / 2 * 8 + lane_index() / 4] = totals[i / 4][i % 4];
      }
    }
  };

  /// For float32. A lane holds whole chunks of its rows, and reads the hidden state from shared memory.
  struct PlainWeights {
    Vector held[kTiles][kWarpChunks * 4];

    DEV void load(const T* weights, int first_unit) {
      UNROLL
      for (int tile = 0; tile < kTiles; ++tile) {
        UNROLL
        for (int i = 0; i < 4 * kWarpChunks; ++i) {
          held[tile][i] = load_weights(weights, first_unit, tile * 32 + lane_index(), chunk_index(i / 4) * 4 + i % 4);
        }
      }
    }

    DEV void multiply(const Vector (&h)[kWarpChunks], int sequences, Sums& sums) const {
      __shared__ uint4 staged[kWarps][kWarpChunks][32];
      UNROLL
      for (int i = 0; i < kWarpChunks; ++i) {
        staged[warp_index()][i][lane_index()] = {h[i].words[0], h[i].words[1], h[i].words[2], h[i].words[3]};
      }
      __syncwarp();
      for (int sequence = 0; sequence < sequences; ++sequence) {
        f32 totals[kTiles][4] = {};
        UNROLL
        for (int i = 0; i < 4 * kWarpChunks; ++i) {
          const uint4 vector = staged[warp_index()][i / 4][sequence * 4 + i % 4];
          const u32 x[4] = {vector.x, vector.y, vector.z, vector.w};
          UNROLL
          for (int j = 0; j < 4 * kTiles; ++j) {
            totals[j / 4][j % 4] += __uint_as_float(held[j / 4][i].words[j % 4]) * __uint_as_float(x[j % 4]);
          }
        }
        UNROLL
        for (int tile = 0; tile < kTiles; ++tile) {
          sums[sequence][tile * 32 + lane_index()] =
              (totals[tile][0] + totals[tile][1]) + (totals[tile][2] + totals[tile][3]);
        }
      }
    }
  };

  /// Waits for the warp's chunks of the rows that start at `rows`.
  static DEV void receive(const uint4* rows, int sequences, Vector (&h)[kWarpChunks]) {
    const uint4* own = rows + lane_index() / 4 * kRowVectors + lane_index() % 4;
    UNROLL
    for (Vector& vector : h) vector = {};
    for (bool waiting = lane_index() / 4 < sequences; waiting;) {
      UNROLL
      for (int i = 0; i < kWarpChunks; ++i) {
        if (chunk_index(i) >= kChunks) continue;
        asm volatile("ld.volatile.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(h[i].words[0]), "=r"(h[i].words[1]), "=r"(h[i].words[2]), "=r"(h[i].words[3])
                     : "l"(own + chunk_index(i) * 4)
                     : "memory");
      }
      u32 largest = 0;
      UNROLL
      for (int i = 0; i < 4 * kWarpChunks; ++i) largest = max(largest, h[i / 4].words[i % 4]);
      waiting = largest == kEmpty;
    }
    __syncwarp();
  }

  /// Every thread calls it, since two units of 16 bits travel in one word.
  static DEV void send(uint4* row, int unit, f32 h, bool has_row) {
    constexpr int kUnitsInWord = 4 / sizeof(T);
    u32 word = __float_as_uint(h);
    if constexpr (kIsHalf<T>) word = pack_pair<T>(h, __shfl_down_sync(~0u, h, 1));
    if (has_row && unit % kUnitsInWord == 0) {
      reinterpret_cast<volatile u32*>(row)[unit / kUnitsInWord] = min(word, kEmpty - 1);
    }
  }

  static DEV f32 sigmoid(f32 x) { return kIsHalf<T> ? quick_sigmoid(x) : fn_sigmoid(x); }

  static DEV void advance(const f32 (&from_input)[kGates], const f32 (&from_hidden)[kGates], f32& h, f32& c) {
    const auto sum = [&](int gate) INLINED { return from_input[gate] + from_hidden[gate]; };
    if constexpr (kGates == 4) {
      c = sigmoid(sum(2)) * c + sigmoid(sum(0)) * tanhf(sum(3));
      h = sigmoid(sum(1)) * tanhf(c);
    } else if constexpr (kGates == 3) {
      const f32 update = sigmoid(sum(0));
      h = (1 - update) * tanhf(from_input[2] + sigmoid(sum(1)) * from_hidden[2]) + update * h;
    } else {
      h = C::kRectifies ? fn_max(sum(0), 0.0f) : tanhf(sum(0));
    }
  }

  using Weights = Either<kIsHalf<T>, TensorCoreWeights, PlainWeights>;

  /// Beside its share of the product, a thread keeps the state of one unit of one sequence.
  static DEV void run_job(const C& p, const Weights& weights, int direction, int first_sequence, int first_unit) {
    __shared__ Sums sums[kWarps];
    const int sequences = smaller(p.batch() - first_sequence, kSequences), own_sequence = threadIdx.x / kUnits;
    const int sequence = first_sequence + own_sequence, unit = first_unit + threadIdx.x % kUnits;
    const bool has_row = own_sequence < sequences, has_unit = has_row && unit < kHidden;
    const auto time_of = [&](int step)
                             INLINED { return C::kReverse != (direction == 1) ? p.steps() - 1 - step : step; };
    const auto write_result = [&](int time, f32 value) INLINED {
      p.result()[((time * p.batch() + sequence) * C::kDirections + direction) * kHidden + unit] =
          convert<typename C::Result>(value);
    };

    f32 h = 0, c = 0, bias[kGates] = {};
    i64 length = 0;
    typename C::Gate upcoming[kGates] = {};
    const auto fetch_input = [&](int step) INLINED {
      if (!has_unit || step >= p.steps()) return;
      UNROLL
      for (int gate = 0; gate < kGates; ++gate) {
        upcoming[gate] = p.from_input(time_of(step), sequence, direction, gate * kHidden + unit);
      }
    };
    if (has_unit) {
      h = widen(p.initial(0, sequence, direction, unit));
      if (kGates == 4) c = widen(p.initial(1, sequence, direction, unit));
      length = p.length(sequence);
      UNROLL
      for (int gate = 0; gate < kGates; ++gate) bias[gate] = widen(p.bias(direction, gate * kHidden + unit));
    }
    fetch_input(0);

    uint4* mailbox =
        static_cast<uint4*>(p.workspace) + (u64(direction) * p.steps() * p.batch() + first_sequence) * kRowVectors;
    if (p.steps() > 0) send(mailbox + own_sequence * kRowVectors, unit, h, has_row);
    for (int step = 0; step < p.steps(); ++step) {
      f32 from_input[kGates], from_hidden[kGates];
      UNROLL
      for (int gate = 0; gate < kGates; ++gate) from_input[gate] = widen(upcoming[gate]);
      fetch_input(step + 1);
      Vector previous[kWarpChunks];
      receive(mailbox, sequences, previous);
      weights.multiply(previous, sequences, sums[warp_index()]);
      __syncthreads();

      const bool running = time_of(step) < length;
      if (running) {
        UNROLL
        for (int gate = 0; gate < kGates; ++gate) {
          from_hidden[gate] = bias[gate];
          UNROLL
          for (const Sums& part : sums) from_hidden[gate] += part[own_sequence][gate * kUnits + threadIdx.x % kUnits];
        }
        advance(from_input, from_hidden, h, c);
      }
      mailbox += p.batch() * kRowVectors;
      if (step + 1 < p.steps()) send(mailbox + own_sequence * kRowVectors, unit, h, has_row);
      if (has_unit) write_result(time_of(step), running ? h : 0);
      __syncthreads();
    }
    if (has_unit) write_result(p.steps(), h);
    if (has_unit && kGates == 4) write_result(p.steps() + 1, c);
  }

  static DEV void run_jobs(const C& p) {
    const int first_unit = blockIdx.x % kTeamBlocks * kUnits, jobs = C::kDirections * divide_up(p.batch(), kSequences);
    Weights weights;
    int loaded_direction = -1;
    for (int job = blockIdx.x / kTeamBlocks; job < jobs; job += gridDim.x / kTeamBlocks) {
      const int direction = job % C::kDirections;
      if (direction != loaded_direction)
        weights.load(p.matrices() + direction * kGates * kHidden * kHidden, first_unit);
      loaded_direction = direction;
      run_job(p, weights, direction, job / C::kDirections * kSequences, first_unit);
    }
  }

  static DEV void clear_mailbox(const C& p) {
    if (thread_index() >= u64(p.steps()) * p.batch() * C::kDirections * kRowVectors) return;
    static_cast<uint4*>(p.workspace)[thread_index()] = {kEmpty, kEmpty, kEmpty, kEmpty};
  }

  static DEV void run(const C& p) {
    p.begin();
    if constexpr (C::kPhase == 0) {
      clear_mailbox(p);
    } else {
      run_jobs(p);
    }
  }
};
