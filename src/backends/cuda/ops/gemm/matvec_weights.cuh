// The weights of matvec.cuh, on their way through shared memory. Copies hold no registers, so a block is small enough
// to start, and fetch, while the previous kernel still runs.

#ifdef ROW_BYTES
DEV u64 chunk_offset(u32 n, u32 chunk) { return u64(n) * ROW_BYTES + chunk * 16; }
#endif

/// 16 bytes of one result's weights.
struct Chunk {
  Vec<u32, 4> words;
#if BITS < 16
  f32 scale;
  u32 zero;
#endif

  DEV f32 element(int index) const {
#if BITS < 16
    constexpr int kInWord = 32 / BITS;
    return (biased_code<BITS>(words.at[index / kInWord], index % kInWord) - __uint_as_float(0x4b000000 | zero)) * scale;
#else
    return __uint_as_float(words.at[index]);
#endif
  }

  /// The 16-bit weights that meet word `j` of a unit of the rows.
  DEV u32 pair(int unit, int j) const {
#if BITS >= 16
    return words.at[j];
#else
    if constexpr (!kPairsNibbles) return pack_pair<A>(element(8 * unit + 2 * j), element(8 * unit + 2 * j + 1));
    // Under these bits, a nibble is the float16 1024 + nibble.
    constexpr u32 kBias = 0x64006400;
    u32 both;
    asm("lop3.b32 %0, %1, 0x000f000f, %2, 0xea;" : "=r"(both) : "r"(words.at[unit] >> 4 * j), "r"(kBias));  // a & b | c
    asm("sub.f16x2 %0, %0, %1;" : "+r"(both) : "r"(zero * 0x10001 + kBias));
    asm("mul.f16x2 %0, %0, %1;" : "+r"(both) : "r"(pack_pair<f16>(scale, scale)));
    return both;
#endif
  }
};

#if BITS < 16
/// The scales or the zero points of all the block's results, from byte `kStart` of shared memory.
template <class T, int kStart>
struct BlockNumbers {
  static constexpr int kRowBytes = BLOCKS * sizeof(T);
  /// Padding keeps eight rows in different banks.
  static constexpr int kRowPitch = kRowBytes % 32 == 0 ? kRowBytes + 16 : kRowBytes;
  static constexpr int kEnd = kStart + kColumns * kRowPitch;

  /// Its last piece may pass the end of the numbers, but not that of their aligned buffer.
  static DEV void fetch(const T* all, int first_n) {
    const char* from = reinterpret_cast<const char*>(all) + u64(first_n) * kRowBytes;
    NO_UNROLL
    for (u32 at = 16 * threadIdx.x; at < kColumns * kRowBytes; at += 16 * kThreads) {
      char* to = shared_memory + kStart + at + at / kRowBytes * (kRowPitch - kRowBytes);
      copy_async<16>(to, from + at, N % kColumns == 0 || at < u64(N - first_n) * kRowBytes);
    }
  }

  static DEV T at(u32 column, u32 block) {
    return reinterpret_cast<T*>(shared_memory + kStart + column * kRowPitch)[block];
  }
};
using Scales = BlockNumbers<Scale, kRingBytes>;
#ifdef ZEROS
using Zeros = BlockNumbers<u8, Scales::kEnd>;
constexpr int kWeightBytes = Zeros::kEnd;
#else
constexpr int kWeightBytes = Scales::kEnd;
#endif
#else
constexpr int kWeightBytes = kRingBytes;
#endif

/// Each thread has a ring of DEPTH steps to itself, so only the scales need a barrier.
struct WeightStream {
  const Params& p;
  const int first_n, first_step = threadIdx.x / 32 % SPLIT;
  const u32 column = threadIdx.x / 32 / SPLIT * 16 + threadIdx.x % 32 / 4;

  DEV WeightStream(const Params& params, int block_n) : p(params), first_n(block_n) {
#if BITS < 16
    Scales::fetch(SCALES, first_n);
#ifdef ZEROS
    Zeros::fetch(ZEROS, first_n);
#endif
#endif
    commit_copies();
    UNROLL
    for (int slot = 0; slot < DEPTH; ++slot) fetch(slot, first_step + slot * SPLIT);
  }

  static DEV u32* place(int slot, int half) {
    return reinterpret_cast<u32*>(shared_memory + ((2 * slot + half) * kThreads + threadIdx.x) * 16);
  }

  DEV void fetch(int slot, int step) const {
    const u32 chunk = 4 * step + threadIdx.x % 4;
    UNROLL
    for (int half = 0; half < 2; ++half) {
      const u32 n = min(first_n + int(column) + 8 * half, N - 1);
      if (chunk < kChunks) copy_async<16>(place(slot, half), WEIGHTS + chunk_offset(n, chunk), true);
    }
    commit_copies();
  }

  DEV Chunk take(int slot, int step, int half) const {
    const u32 chunk = 4 * step + threadIdx.x % 4;
    if (kChunks % 4 != 0 && chunk >= kChunks) return {};
    Chunk taken = {load_raw<4>(place(slot, half))};
#if BITS < 16
    taken.scale = widen(Scales::at(column + 8 * half, chunk / (BLOCK / kChunk)));
#ifdef ZEROS
    taken.zero = Zeros::at(column + 8 * half, chunk / (BLOCK / kChunk));
#else
    taken.zero = 1 << BITS - 1;
#endif
#endif
    return taken;
  }

  /// A barrier must follow.
  DEV void wait_for_scales() const { wait_for_copies<DEPTH>(); }

  template <class Sums>
  DEV void multiply(Sums& sums, int rows) const {
    NO_UNROLL
    for (int step = first_step, slot = 0; step < kSteps; step += SPLIT, slot = slot + 1 == DEPTH ? 0 : slot + 1) {
      wait_for_copies<DEPTH - 1>();
      const Chunk chunks[2] = {take(slot, step, 0), take(slot, step, 1)};
      sums.add(chunks, step, rows);
      fetch(slot, step + DEPTH * SPLIT);
    }
  }
};
