// Attention without the matrix of scores: keys pass through shared memory, and each query keeps a running maximum, sum
// and weighted values. A warp takes 16 queries and WARP_KEYS keys of each tile; KEY_WARPS above 1 share out the keys,
// which shortens the kernel when there are too few queries to fill the GPU. With WARPGROUPS, four warps multiply as
// one. With MAY_SPLIT the blocks along y share out the tiles of keys too, and a second phase merges their results.
// GROUP heads that share their keys run as one: a row is then one query of one of them.
#if WARPGROUPS
#include "device/warpgroup.cuh"
#else
#include "device/mma.cuh"
#endif

constexpr int kThreads = QUERY_WARPS * KEY_WARPS * 32, kQueries = QUERY_WARPS * 16, kKeys = KEY_WARPS * WARP_KEYS;
constexpr int kDepth = divide_up(DEPTH, 16) * 16, kValues = divide_up(VALUES, 16) * 16;
constexpr int kChunk = 16 / sizeof(T), kPanel = 8 * kChunk;
constexpr int kKeyBytes = divide_up(DEPTH, kPanel) * kPitch,
              kStageBytes = kKeys * (kKeyBytes + divide_up(VALUES, kPanel) * kPitch);
/// So many queries go through the same instructions.
constexpr int kTogether = WARPGROUPS ? 64 : 16;
/// A row of results is followed by its maximum and its sum.
constexpr int kResultPitch = kValues + 8;
// Without a bias the scale joins the exponent's. With one it cannot: float's lowest, a usual mask, would overflow.
constexpr bool kLateScale = !HAS_BIAS && SOFTCAP == 0 && SCALE > 1e-9 && SCALE < 1e9;
constexpr f32 kExponent = kLateScale ? f32(SCALE) * kLog2E : kLog2E;

DEV f32 scaled_score(f32 product) {
  const f32 score = product * f32(SCALE), cap = SOFTCAP;
  return cap > 0 ? cap * tanhf(score * (1 / cap)) : score;
}

/// Copies kRows rows from `first` on, with zeros beyond `count` rows and beyond kLength elements. Keys and values are
/// reordered so that, of every 16, a lane's scores are those of 4 neighbours, whose bias it loads at once.
template <int kRows, int kLength, bool kReordered, class Offset>
DEV void copy_rows(char* to, const T* from, Offset offset_of, int first, int count) {
  constexpr int kStep = kThreads / 8;
  UNROLL
  for (int start = 0; start < kRows; start += kStep) {
    const u32 row = start + threadIdx.x / 8;
    const u32 place = kReordered ? (row & ~14) | (row & 2) << 2 | (row & 12) >> 1 : row;
    if (start + kStep > kRows && row >= kRows) break;
    UNROLL
    for (int panel = 0; panel < divide_up(kLength, kPanel); ++panel) {
      const u32 chunk = panel * 8 + threadIdx.x % 8;
      const bool present = first + int(row) < count && chunk * kChunk < kLength;
      if (chunk >= divide_up(kLength, 16) * 16 / kChunk) break;
      copy_async<16>(to + tile_offset<kRows>(place, chunk), from + int(offset_of(first + row) + chunk * kChunk),
                     present);
    }
  }
}

/// Starts a tile on its way into L2, which needs no wait for the kernel that may still be adding rows to it.
template <int kLength>
DEV void prefetch_rows(const T* from, int stride, int first, int count) {
  for (int row = first + threadIdx.x; row < min(first + kKeys, count); row += kThreads) {
    UNROLL
    for (int at = 0; at < kLength; at += 4 * kChunk) prefetch_line(from + (row * stride + at));
  }
}

#if SINGLE
#include "ops/attention/attention_single.cuh"
#else
#include "ops/attention/attention_half.cuh"
#endif

DEV f32 finite_or_zero(f32 peak) { return peak == -infinity() ? 0 : peak; }

/// A lane holds two queries, 8 apart, and for each a quarter of the scores and of the values.
struct Softmax {
  Multiplier multiplier;
  f32 peak[2] = {-infinity(), -infinity()}, sum[2] = {}, values[kValues / 8][4] = {};
#if HAS_BIAS
  Vec<Bias, BIAS_WIDTH> bias[2][WARP_KEYS / 4 / BIAS_WIDTH];
  DEV f32 bias_of(int r, int e) const { return widen(bias[r][e / BIAS_WIDTH].at[e % BIAS_WIDTH]); }
#else
  DEV f32 bias_of(int, int) const { return 0; }
#endif

  /// Which key a lane's score `e` is for, counted from its first.
  static DEV constexpr int key_of(int e) { return e / 4 * 16 + e % 4; }

  /// Turns the scores of query `r` into weights, and scales what came before them to their maximum.
  template <int kCount, bool kWhole>
  DEV void weigh(f32 (&scores)[kCount / 8][4], int r, int visible) {
    f32 highest = peak[r];
    UNROLL
    for (int e = 0; e < kCount / 4; ++e) {
      f32& score = scores[e / 2][2 * r + e % 2];
      if (!kLateScale) score = scaled_score(score) + bias_of(r, e);
      if (!kWhole && key_of(e) >= visible) score = -infinity();
      highest = fmaxf(highest, score);
    }
    highest = fmaxf(highest, __shfl_xor_sync(~0u, highest, 1));
    highest = fmaxf(highest, __shfl_xor_sync(~0u, highest, 2));
    const f32 base = finite_or_zero(highest), decay = quick_exp2((peak[r] - base) * kExponent);
    peak[r] = highest;
    sum[r] *= decay;
    UNROLL
    for (int e = 0; e < kCount / 4; ++e) {
      f32& score = scores[e / 2][2 * r + e % 2];
      sum[r] += score =
          quick_exp2(kLateScale && kSame<T, f16> ? score * kExponent - base * kExponent : (score - base) * kExponent);
    }
    UNROLL
    for (int e = 0; e < kValues / 4; ++e) values[e / 2][2 * r + e % 2] *= decay;
  }

  /// Takes in kCount keys. Of a lane's own only those before `visible` count, unless kWhole. A warp without
  /// queries only keeps its group company.
  template <int kCount, bool kWhole>
  DEV void add(const char* keys, bool has_queries, const int (&visible)[2]) {
    f32 scores[kCount / 8][4] = {};
    multiplier.multiply_keys<kCount>(scores, keys);
    if (!WARPGROUPS || has_queries) {
      weigh<kCount, kWhole>(scores, 0, visible[0]);
      weigh<kCount, kWhole>(scores, 1, visible[1]);
    }
    multiplier.multiply_values<kCount>(values, scores, keys + kKeys * kKeyBytes);
  }

  DEV void save(f32* results) {
    UNROLL
    for (int r = 0; r < 2; ++r) {
      f32* row = results + (threadIdx.x / 4 % 8 + 8 * r) * kResultPitch;
      sum[r] += __shfl_xor_sync(~0u, sum[r], 1);
      sum[r] += __shfl_xor_sync(~0u, sum[r], 2);
      if (threadIdx.x % 4 == 0) row[kValues] = peak[r], row[kValues + 1] = sum[r];
      UNROLL
      for (int d = 0; d < kValues / 8; ++d) store<2>(row + d * 8 + threadIdx.x % 4 * 2, values[d] + 2 * r);
    }
  }
};

DEV int key_count(const Params& p) {
#if CACHED
  return CAPACITY - int(min(max(*SPARE, 0ll), i64(CAPACITY)));  // The bounds matter only for the tuner's made-up data.
#else
  return CAPACITY;
#endif
}

/// 8 values of one query, weighted by some of its keys.
struct Partial {
  f32 peak = -infinity(), sum = 0, values[8] = {};

  Partial() = default;

  /// Merges `count` rows of results that lie `pitch` apart.
  DEV Partial(const f32* row, int pitch, int count, int column) {
    UNROLL
    for (int w = 0; w < count; ++w) peak = fmaxf(peak, row[w * pitch + kValues]);
    UNROLL
    for (int w = 0; w < count; ++w) {
      const f32 share = count == 1 ? 1 : quick_exp2((row[w * pitch + kValues] - finite_or_zero(peak)) * kExponent);
      f32 part[8];
      load<8>(row + w * pitch + column, part);
      sum += share * row[w * pitch + kValues + 1];
      UNROLL
      for (int j = 0; j < 8; ++j) values[j] += share * part[j];
    }
  }

  DEV void absorb(const Partial& other) {
    const f32 highest = fmaxf(peak, other.peak), base = finite_or_zero(highest);
    const f32 own = quick_exp2((peak - base) * kExponent), others = quick_exp2((other.peak - base) * kExponent);
    peak = highest;
    sum = sum * own + other.sum * others;
    UNROLL
    for (int j = 0; j < 8; ++j) values[j] = values[j] * own + other.values[j] * others;
  }

  DEV void save(f32* row, int column) const {
    store<8>(row + column, values);
    if (column == 0) row[kValues] = peak, row[kValues + 1] = sum;
  }

  DEV void finish(const Params& p, int i, const Extras<8>& extras, bool has_keys) {
    const f32 factor = sum == 0 && (ZERO_HIDDEN || !has_keys) ? 0 : quick_reciprocal(sum);
    UNROLL
    for (f32& value : values) value *= factor;
    write(p, i, extras, values);
  }
};

#if PHASE == 1

/// So many lanes share the splits of 8 values, and so load them all at once.
constexpr int kMergingLanes = 16;

KERNEL(attention, 128) {
  begin(p);
  const int item = thread_index() / kMergingLanes, lane = threadIdx.x % kMergingLanes;
  const int row = min(item / (VALUES / 8), ROWS - 1), column = item % (VALUES / 8) * 8;
  const bool has_keys = key_count(p) > 0;
  Extras<8> extras;
  fetch(p, row * VALUES + column, extras);
  Partial all;
  for (int split = lane; split < KEY_SPLITS; split += kMergingLanes) {
    all.absorb(Partial(static_cast<const f32*>(p.workspace) + (split * ROWS + row) * kResultPitch, 0, 1, column));
  }
  UNROLL
  for (int mask = 1; mask < kMergingLanes; mask *= 2) all.absorb(shuffle_xor(all, mask));
  if (lane == 0 && item < ROWS * (VALUES / 8)) all.finish(p, row * VALUES + column, extras, has_keys);
}

#else

KERNEL(attention, kThreads) {
  const int rows = QUERIES * GROUP;
  const u32 tiles = divide_up(rows, kQueries), groups = HEADS / GROUP;
  const int first = blockIdx.x % tiles * kQueries, head = blockIdx.x / tiles % groups * GROUP,
            batch = blockIdx.x / tiles / groups;
  // The shuffle tells the compiler that the branches on `warp` never split a warp.
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  const int warp_query = warp % QUERY_WARPS * 16, key_warp = warp / QUERY_WARPS;
  const int query = first + warp_query + threadIdx.x / 4 % 8, lane_key = threadIdx.x % 4 * 4;
  const int group_query = first + warp_query / kTogether * kTogether;
  const int first_key = MAY_SPLIT ? blockIdx.y * kKeys : 0, stride = MAY_SPLIT ? gridDim.y * kKeys : kKeys;
  if (CACHED) {
    prefetch_rows<DEPTH>(K_DATA(batch, head), K_STRIDE, first_key, CAPACITY);
    prefetch_rows<VALUES>(V_DATA(batch, head), V_STRIDE, first_key, CAPACITY);
    begin(p);
  }
  const int all_keys = key_count(p);
  const auto keys_of = [&](int row) { return CAUSAL ? min(all_keys, row / GROUP + all_keys - QUERIES + 1) : all_keys; };
  const int keys = keys_of(first + kQueries - 1);
  char* stages = shared_memory + kQueries * kKeyBytes;
  const auto copy_tile = [&](int start) INLINED {
    char* stage = stages + u32(start) / stride % 2 * kStageBytes;
    if (start < keys) {
      copy_rows<kKeys, DEPTH, true>(stage, K_DATA(batch, head), [&](u32 row) { return row * K_STRIDE; }, start, keys);
      copy_rows<kKeys, VALUES, true>(
          stage + kKeys * kKeyBytes, V_DATA(batch, head), [&](u32 row) { return row * V_STRIDE; }, start, keys);
    }
    commit_copies();
  };
  if (!CACHED) begin(p);
  const auto query_offset = [&](u32 row) { return row / GROUP * Q_STRIDE + row % GROUP * Q_HEAD_STRIDE; };
  copy_rows<kQueries, DEPTH, false>(shared_memory, Q_DATA(batch, head), query_offset, first, rows);
  copy_tile(first_key);
  Softmax softmax;
  NO_UNROLL
  for (int start = first_key; start < keys; start += stride) {
    const int key = start + key_warp * WARP_KEYS, present = keys_of(group_query + kTogether - 1) - key;
#if HAS_BIAS
    UNROLL
    for (int e = 0; e < WARP_KEYS / 4; e += BIAS_WIDTH) {
      const int column = min(key + lane_key + Softmax::key_of(e), all_keys - BIAS_WIDTH);
      UNROLL
      for (int r = 0; r < 2; ++r) {
        const int row = min(query + r * 8, rows - 1), own_head = head + row % GROUP, own_query = row / GROUP;
        softmax.bias[r][e / BIAS_WIDTH] = load_raw<BIAS_WIDTH>(BIAS(batch, own_head, own_query, column));
      }
    }
#endif
    wait_for_copies<0>();
#if WARPGROUPS
    publish_to_warpgroups();
#endif
    __syncthreads();
    copy_tile(start + stride);
    // Warpgroups load them anew for each tile: CUDA 13.0 can overwrite a wgmma's operand that a later turn still needs.
    if (WARPGROUPS || start == first_key) softmax.multiplier.load_queries(warp_query);
    if (group_query < rows && present > 0) {
      const char* tile = stages + u32(start) / stride % 2 * kStageBytes + key_warp * WARP_KEYS * kPitch;
      const int visible[2] = {keys_of(query) - key - lane_key, keys_of(query + 8) - key - lane_key};
      const bool has_queries = first + warp_query < rows;
      // With fixed sizes, the compiler drops the forms that never come up.
      const bool ragged = CAUSAL || all_keys % WARP_KEYS != 0;
      if (!ragged || key + WARP_KEYS <= keys_of(group_query))
        softmax.add<WARP_KEYS, true>(tile, has_queries, visible);
      else if (WARP_KEYS > 16 && (CAUSAL ? present : all_keys % WARP_KEYS) <= 16)
        softmax.add<16, false>(tile, has_queries, visible);
      else
        softmax.add<WARP_KEYS, false>(tile, has_queries, visible);
    }
  }
  wait_for_copies<0>();  // With no keys, the queries are still on their way into the memory that the results take.
  __syncthreads();
  f32* results = reinterpret_cast<f32*>(shared_memory);
  softmax.save(results + (key_warp * kQueries + warp_query) * kResultPitch);
  __syncthreads();
  UNROLL
  for (int start = 0; start < kQueries * (VALUES / 8); start += kThreads) {
    const int row = (start + threadIdx.x) / (VALUES / 8), column = (start + threadIdx.x) % (VALUES / 8) * 8;
    if (row >= kQueries || first + row >= rows) break;
    const int result_row = (batch * QUERIES + (first + row) / GROUP) * HEADS + head + (first + row) % GROUP;
    const bool is_split = MAY_SPLIT && gridDim.y > 1;
    Extras<8> extras;
    if (!is_split) fetch(p, result_row * VALUES + column, extras);
    Partial partial(results + row * kResultPitch, kQueries * kResultPitch, KEY_WARPS, column);
    if (is_split)
      partial.save(static_cast<f32*>(p.workspace) + (blockIdx.y * ROWS + result_row) * kResultPitch, column);
    else
      partial.finish(p, result_row * VALUES + column, extras, all_keys > 0);
  }
}

#endif
