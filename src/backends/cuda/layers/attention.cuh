// Attention without the matrix of scores: keys pass through shared memory, and each query keeps a running maximum, sum
// and weighted values. A warp takes 16 queries and WARP_KEYS keys of each tile; KEY_WARPS above 1 share out the keys,
// which shortens the kernel when there are too few queries to fill the GPU.
#include "layers/mma.cuh"

constexpr int kThreads = QUERY_WARPS * KEY_WARPS * 32, kQueries = QUERY_WARPS * 16, kKeys = KEY_WARPS * WARP_KEYS;
constexpr int kDepth = divide_up(DEPTH, 16) * 16, kValues = divide_up(VALUES, 16) * 16;
constexpr int kPitch = kDepth * 2 + 16, kValuePitch = kValues * 2 + 16, kStageBytes = kKeys * (kPitch + kValuePitch);
/// A row of results is followed by its maximum and its sum.
constexpr int kResultPitch = kValues + 8;
// Without a bias the scale joins the exponent's. With one it cannot: float's lowest, a usual mask, would overflow.
constexpr bool kLateScale = !HAS_BIAS && SCALE > 1e-9 && SCALE < 1e9;
constexpr f32 kExponent = kLateScale ? f32(SCALE) * kLog2E : kLog2E;

/// Copies kRows rows from `first` on, with zeros beyond `count` rows and beyond kLength elements.
template <int kRows, int kLength, int kRowPitch>
DEV void copy_rows(char* to, const T* from, int stride, int first, int count) {
  constexpr int kChunks = kRowPitch / 16 - 1;
  UNROLL
  for (int start = 0; start < kRows * kChunks; start += kThreads) {
    const u32 item = start + threadIdx.x;
    const int row = item / kChunks, chunk = item % kChunks;
    const bool present = first + row < count && chunk * 8 < kLength;
    if (start + kThreads > kRows * kChunks && row >= kRows) break;
    copy_async<16>(to + row * kRowPitch + chunk * 16, from + (present ? (first + row) * stride + chunk * 8 : 0),
                   present);
  }
}

DEV f32 finite_or_zero(f32 peak) { return peak == -infinity() ? 0 : peak; }

/// A lane holds two queries, 8 apart, and two of every 8 keys or values.
struct Softmax {
  u32 queries[kDepth / 16][4];
  f32 bias[WARP_KEYS / 8][4];
  f32 peak[2] = {-infinity(), -infinity()}, sum[2] = {}, values[kValues / 8][4] = {};

  /// The first `present` keys exist, and of a lane's own only those before `visible` count. kWhole: all of them do.
  template <bool kWhole>
  DEV void add(const char* keys, const char* rows, int present, const int (&visible)[2]) {
    f32 scores[WARP_KEYS / 8][4] = {};
    u32 right[4];
    UNROLL
    for (int j = 0; j < WARP_KEYS / 16; ++j) {
      if (!kWhole && j * 16 >= present) break;
      UNROLL
      for (int d = 0; d < kDepth / 16; ++d) {
        load_matrices(right, keys + j * 16 * kPitch + d * 32 + b_lane_offset(kPitch));
        mma<T, T>(scores[2 * j], queries[d], right);
        mma<T, T>(scores[2 * j + 1], queries[d], right + 2);
      }
    }
    UNROLL
    for (int r = 0; r < 2; ++r) {
      f32 highest = peak[r];
      UNROLL
      for (int e = 0; e < WARP_KEYS / 4; ++e) {
        f32& score = scores[e / 2][2 * r + e % 2];
        if (!kLateScale) score = score * f32(SCALE) + (HAS_BIAS ? bias[e / 2][2 * r + e % 2] : 0);
        if (!kWhole && e / 2 * 8 + e % 2 >= visible[r]) score = -infinity();
        highest = fmaxf(highest, score);
      }
      highest = fmaxf(highest, __shfl_xor_sync(~0u, highest, 1));
      highest = fmaxf(highest, __shfl_xor_sync(~0u, highest, 2));
      const f32 base = finite_or_zero(highest), decay = quick_exp2((peak[r] - base) * kExponent);
      peak[r] = highest;
      sum[r] *= decay;
      UNROLL
      for (int e = 0; e < WARP_KEYS / 4; ++e) {
        f32& score = scores[e / 2][2 * r + e % 2];
        sum[r] += score =
            quick_exp2(kLateScale && kSame<T, f16> ? score * kExponent - base * kExponent : (score - base) * kExponent);
      }
      UNROLL
      for (int e = 0; e < kValues / 4; ++e) values[e / 2][2 * r + e % 2] *= decay;
    }
    UNROLL
    for (int j = 0; j < WARP_KEYS / 16; ++j) {
      if (!kWhole && j * 16 >= present) break;
      u32 weights[4];
      UNROLL
      for (int r = 0; r < 4; ++r)
        weights[r] = pack_pair<T>(scores[2 * j + r / 2][r % 2 * 2], scores[2 * j + r / 2][r % 2 * 2 + 1]);
      UNROLL
      for (int d = 0; d < kValues / 16; ++d) {
        load_matrices<true>(right, rows + j * 16 * kValuePitch + d * 32 + a_lane_offset(kValuePitch));
        mma<T, T>(values[2 * d], weights, right);
        mma<T, T>(values[2 * d + 1], weights, right + 2);
      }
    }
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

/// Merges what the key warps found for 8 values of one query, and writes them at `i`.
DEV void write_values(const Params& p, const f32* row, int column, int i) {
  constexpr int kPart = kQueries * kResultPitch;
  Extras<8> extras;
  fetch(p, i, extras);
  f32 peak = -infinity(), sum = 0, values[8] = {};
  UNROLL
  for (int w = 0; w < KEY_WARPS; ++w) peak = fmaxf(peak, row[w * kPart + kValues]);
  UNROLL
  for (int w = 0; w < KEY_WARPS; ++w) {
    const f32 share = KEY_WARPS == 1 ? 1 : quick_exp2((row[w * kPart + kValues] - finite_or_zero(peak)) * kExponent);
    f32 part[8];
    load<8>(row + w * kPart + column, part);
    sum += share * row[w * kPart + kValues + 1];
    UNROLL
    for (int j = 0; j < 8; ++j) values[j] += share * part[j];
  }
  const f32 factor = sum == 0 && (ZERO_HIDDEN || KEYS == 0) ? 0 : quick_reciprocal(sum);
  UNROLL
  for (f32& value : values) value *= factor;
  write(p, i, extras, values);
}

KERNEL(attention, kThreads) {
  const u32 tiles = divide_up(QUERIES, kQueries);
  const int first = blockIdx.x % tiles * kQueries, head = blockIdx.x / tiles % HEADS,
            batch = blockIdx.x / tiles / HEADS;
  const int warp_query = threadIdx.x / 32 % QUERY_WARPS * 16, key_warp = threadIdx.x / 32 / QUERY_WARPS;
  const int query = first + warp_query + threadIdx.x / 4 % 8, lane_key = threadIdx.x % 4 * 2;
  const auto keys_of = [&](int q) { return CAUSAL ? min(KEYS, q + KEYS - QUERIES + 1) : KEYS; };
  const int keys = keys_of(first + kQueries - 1);
  char* stages = shared_memory + kQueries * kPitch;
  const auto copy_tile = [&](int start) INLINED {
    char* stage = stages + u32(start) / kKeys % 2 * kStageBytes;
    if (start < keys) {
      copy_rows<kKeys, DEPTH, kPitch>(stage, K_DATA(batch, head), K_STRIDE, start, keys);
      copy_rows<kKeys, VALUES, kValuePitch>(stage + kKeys * kPitch, V_DATA(batch, head), V_STRIDE, start, keys);
    }
    commit_copies();
  };
  begin(p);
  copy_rows<kQueries, DEPTH, kPitch>(shared_memory, Q_DATA(batch, head), Q_STRIDE, first, QUERIES);
  copy_tile(0);
  Softmax softmax;
  NO_UNROLL
  for (int start = 0; start < keys; start += kKeys) {
    copy_tile(start + kKeys);
    const int key = start + key_warp * WARP_KEYS, present = keys_of(first + warp_query + 15) - key;
    const bool active = first + warp_query < QUERIES && present > 0;
#if HAS_BIAS
    UNROLL
    for (int e = 0; e < WARP_KEYS / 2; e += BIAS_WIDTH) {
      const int column = min(key + e / 4 * 8 + lane_key + e % 2, KEYS - BIAS_WIDTH);
      Wide<Bias> loaded[BIAS_WIDTH];
      load<BIAS_WIDTH>(BIAS(batch, head, min(query + e / 2 % 2 * 8, QUERIES - 1), column), loaded);
      UNROLL
      for (int j = 0; j < BIAS_WIDTH; ++j) softmax.bias[e / 4][e % 4 + j] = f32(loaded[j]);
    }
#endif
    wait_for_copies<1>();
    __syncthreads();
    if (start == 0) {
      UNROLL
      for (int d = 0; d < kDepth / 16; ++d) {
        load_matrices(softmax.queries[d], shared_memory + warp_query * kPitch + d * 32 + a_lane_offset(kPitch));
      }
    }
    if (active) {
      const char* stage = stages + u32(start) / kKeys % 2 * kStageBytes;
      const char* key_rows = stage + key_warp * WARP_KEYS * kPitch;
      const char* value_rows = stage + kKeys * kPitch + key_warp * WARP_KEYS * kValuePitch;
      const int visible[2] = {keys_of(query) - key - lane_key, keys_of(query + 8) - key - lane_key};
      if (key + WARP_KEYS <= keys_of(first + warp_query))
        softmax.add<true>(key_rows, value_rows, present, visible);
      else
        softmax.add<false>(key_rows, value_rows, present, visible);
    }
    __syncthreads();
  }
  if (keys <= 0) {  // The queries are still on their way into the memory that the results take.
    wait_for_copies<0>();
    __syncthreads();
  }
  f32* results = reinterpret_cast<f32*>(shared_memory);
  softmax.save(results + (key_warp * kQueries + warp_query) * kResultPitch);
  __syncthreads();
  UNROLL
  for (int start = 0; start < kQueries * (VALUES / 8); start += kThreads) {
    const int row = (start + threadIdx.x) / (VALUES / 8), column = (start + threadIdx.x) % (VALUES / 8) * 8;
    if (row >= kQueries || first + row >= QUERIES) break;
    write_values(p, results + row * kResultPitch, column,
                 ((batch * QUERIES + first + row) * HEADS + head) * VALUES + column);
  }
}
