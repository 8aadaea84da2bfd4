// The left operand of matvec.cuh: normalised, if there is an EPSILON, and staged in shared memory.

/// The units that a warp reads together are neighbours.
template <class T>
DEV T* staged(int row, int step, int unit, int chunk) {
  return reinterpret_cast<T*>(shared_memory + kWeightBytes + row * PITCH + ((step * kUnits + unit) * 4 + chunk) * 16);
}

/// The warps form a team for each row, and a thread takes eight elements at a time.
struct RowStager {
  const Params& p;
  const int team_warps, row, lane;
  const bool has_row;
  const u32 start;
  f32 gain[8], bias[8];

  DEV RowStager(const Params& params, int first_row, int rows)
      : p(params),
        team_warps(rows == 1   ? kWarps
                   : rows == 2 ? kWarps / 2
                   : rows <= 4 ? kWarps / 4
                               : kWarps / 8),
        row(threadIdx.x / 32 >> __ffs(team_warps) - 1),
        lane(threadIdx.x & 32 * team_warps - 1),
        has_row(row < rows),
        start((first_row + row) * K) {
    if (8 * lane < K) read_constants(8 * lane);
  }

  DEV void read_constants(int k) {
#ifdef READ_GAIN
    READ_GAIN(p, k, gain);
#endif
#ifdef READ_BIAS
    READ_BIAS(p, k, bias);
#endif
  }

  /// Calls `visit(k, x)` on the thread's share of its row. The loads of a batch start together.
  template <class Visit>
  DEV void each_eight(Visit visit) const {
    constexpr int kBatch = smaller(divide_up(K, 8 * kThreads), 2);
    NO_UNROLL
    for (int first = 8 * lane; has_row && first < K; first += kBatch * 256 * team_warps) {
      f32 x[kBatch][8];
      UNROLL
      for (int i = 0; i < kBatch; ++i) READ_ROWS(p, start + min(first + i * 256 * team_warps, K - 8), x[i]);
      UNROLL
      for (int i = 0; i < kBatch; ++i) {
        if (const int k = first + i * 256 * team_warps; k < K) visit(k, x[i]);
      }
    }
  }

  /// The mean of `term(x)` over the row. Each `kSlot` is for one use.
  template <int kSlot, class Term>
  DEV f32 mean_of(Term term) const {
    __shared__ f32 partial[kWarps];
    f32 sum = 0;
    each_eight([&](int, const f32(&x)[8]) INLINED {
      UNROLL
      for (const f32 value : x) sum += term(value);
    });
    UNROLL
    for (int mask = 1; mask < 32; mask *= 2) sum += __shfl_xor_sync(~0u, sum, mask);
    if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = sum;
    __syncthreads();
    sum = 0;
    UNROLL
    for (int warp = 0; warp < kWarps; ++warp) sum += warp < team_warps ? partial[row * team_warps + warp] : 0;
    return sum * (1.0f / K);
  }

  DEV void put(u32 k, const f32 (&x)[8]) const {
    const f32 paired[8] = {x[0], x[4], x[1], x[5], x[2], x[6], x[3], x[7]};
    UNROLL
    for (int e = 0; e < 8; e += kUnit) {
      const u32 unit = (k + e) / kUnit, chunk = unit / kUnits;
      store<kUnit>(staged<A>(row, chunk / 4, unit % kUnits, chunk % 4), (kPairsNibbles ? paired : x) + e);
    }
  }

  DEV void run() {
#ifdef EPSILON
    const f32 mean = RMS ? 0 : mean_of<0>([](f32 x) { return x; });
    const f32 factor = rsqrtf(mean_of<1>([&](f32 x) { return (x - mean) * (x - mean); }) + f32(EPSILON));
#endif
    each_eight([&](int k, f32(&x)[8]) INLINED {
#ifdef EPSILON
      if (k != 8 * lane) read_constants(k);
      UNROLL
      for (int j = 0; j < 8; ++j) {
        x[j] = (x[j] - mean) * factor;
#ifdef READ_GAIN
        x[j] *= gain[j];
#endif
#ifdef READ_BIAS
        x[j] += bias[j];
#endif
      }
      if constexpr (kIsHalf<A>) note_roundings<A, 8>(p.faults, x);
#endif
      put(k, x);
    });
    if (has_row && K + 8 * lane < 4 * kSteps * kChunk) put(K + 8 * lane, {});
  }
};
