// Applies COUNT updates, which lie as [..., LENGTH, INNER], to RESULT. Only those along LENGTH can meet in one element,
// and each METHOD gives the same bits whatever order its threads run in.

#define IN_ORDER 0
#define LAST_STAYS 1
#define FIXED_POINT_SUM 2
#define ANY_ORDER 3

template <class Real>
DEV Real checked(const Params& p, Real result) {
  if constexpr (REPORTS_OVERFLOW) p.faults.note_rounding<T>(f32(result));
  return result;
}

#if METHOD == IN_ORDER

/// One thread goes along LENGTH.
KERNEL(scatter, THREADS) {
  begin(p);
  const u32 column = thread_index() * WIDTH;
  if (column >= COLUMNS) return;
  for (int step = 0; step < LENGTH; ++step) {
    const u32 i = (column / INNER * LENGTH + step) * INNER + column % INNER;
    const int at = locate(p, i);
    if (at < 0) continue;
    Wide<T> update[WIDTH], value[WIDTH];
    READ(p, i, update);
    load<WIDTH>(RESULT + at, value);
    UNROLL
    for (int j = 0; j < WIDTH; ++j) value[j] = checked(p, COMBINE(value[j], update[j]));
    store<WIDTH>(RESULT + at, value);
  }
}

#elif METHOD == LAST_STAYS

/// The workspace comes to name, for each SLICE of the result that is aimed at, the last slice of updates that does so.
KERNEL(scatter, THREADS) {
  begin(p);
  const u32 item = thread_index();
  if (item >= COUNT / (PHASE < 2 ? SLICE : WIDTH)) return;
  const u32 i = item * (PHASE < 2 ? SLICE : WIDTH);
  const int at = locate(p, i);
  if (at < 0) return;
  u32& last = static_cast<u32*>(p.workspace)[at / SLICE];
  if (PHASE == 0) last = 0;
  if (PHASE == 1) atomicMax(&last, item);
  if (PHASE == 2 && last == i / SLICE) {
    Wide<T> update[WIDTH];
    READ(p, i, update);
    store<WIDTH>(RESULT + at, update);
  }
}

#elif METHOD == FIXED_POINT_SUM

/// Integers add up alike in any order. So an element's updates are summed as 64-bit multiples of a power of two, which
/// the largest of them decides: it keeps at least 31 bits. Beside an infinity, the sum only notes their signs.
KERNEL(scatter, THREADS) {
  constexpr u32 kInfinity = 0x7f800000;
  begin(p);
  const u32 i = thread_index();
  u64* sums = static_cast<u64*>(p.workspace);
  u32* peaks = reinterpret_cast<u32*>(sums + RESULT_COUNT);
  const auto shift_for = [&](u32 peak) { return 30 + __clz(LENGTH) + 126 - int(peak >> 23); };
  if (i >= (PHASE == 0 || PHASE == 3 ? RESULT_COUNT : COUNT)) return;
  if (PHASE == 0) {
    sums[i] = peaks[i] = 0;
  } else if (PHASE == 3) {
    const u32 peak = peaks[i];
    if (peak == 0) return;
    f64 sum = ldexp(f64(i64(sums[i])), -shift_for(peak));
    if (peak >= kInfinity) {
      sum = __uint_as_float(peak > kInfinity || sums[i] == 3 ? kInfinity + 1 : kInfinity | u32(sums[i] == 2) << 31);
    }
    RESULT[i] = convert<T>(checked(p, widen(RESULT[i]) + sum));
  } else if (const int at = locate(p, i); at >= 0) {
    f32 update;
    READ(p, i, &update);
    if (PHASE == 1) {
      atomicMax(peaks + at, __float_as_uint(update) & ~(1u << 31));
    } else if (peaks[at] < kInfinity) {
      atomicAdd(sums + at, u64(__float2ll_rn(ldexpf(update, shift_for(peaks[at])))));
    } else if (isinf(update)) {
      atomicOr(sums + at, update > 0 ? 1ull : 2ull);
    }
  }
}

#elif METHOD == ANY_ORDER

/// Elements narrower than a word are swapped with the word that holds them.
KERNEL(scatter, THREADS) {
  using Word = Either<sizeof(T) == 8, u64, u32>;
  begin(p);
  const u32 i = thread_index();
  const int at = i < COUNT ? locate(p, i) : -1;
  if (at < 0) return;
  Wide<T> update;
  READ(p, i, &update);
  Word* word = reinterpret_cast<Word*>(u64(RESULT + at) / sizeof(Word) * sizeof(Word));
  union {
    Word bits;
    T at[sizeof(Word) / sizeof(T)];
  } next;
  if (ADDS && sizeof(T) == sizeof(Word)) {
    next.at[0] = convert<T>(update);
    atomicAdd(word, next.bits);
    return;
  }
  const int place = RESULT + at - reinterpret_cast<T*>(word);
  for (Word seen = *word, expected = ~seen; seen != expected;) {
    next.bits = expected = seen;
    next.at[place] = convert<T>(COMBINE(widen(next.at[place]), update));
    seen = atomicCAS(word, expected, next.bits);
  }
}

#endif
