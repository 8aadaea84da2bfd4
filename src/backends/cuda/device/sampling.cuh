// Where gathers, pads, pools and resizes find their elements. `read(index, values)` gives N of the input's.
#pragma once

/// Moves `at` by `index` steps along an axis, if that is in range; a negative index counts from the end.
DEV bool advance(int& at, i64 index, int size, int stride) {
  if (index < 0) index += size;
  const bool found = u64(index) < u64(size);
  if (found) at += int(index) * stride;
  return found;
}

enum class PadMode { kConstant, kEdge, kReflect, kSymmetric, kWrap };

/// The position that stands for `at` on a padded axis. Clears `inside` if the fill value does.
template <PadMode kMode>
DEV int pad_source(int at, int size, bool& inside) {
  if (u32(at) < u32(size) && size > 0) return at;
  if (kMode == PadMode::kConstant || size <= 0) return inside = false;
  if (kMode == PadMode::kEdge || size == 1) return at < 0 ? 0 : size - 1;
  if (kMode == PadMode::kWrap) return floor_mod(at, size);
  const int edge = kMode == PadMode::kSymmetric, period = 2 * (size - 1 + edge), phase = floor_mod(at, period);
  return phase < size ? phase : period - edge - phase;
}

/// The running maxima or sums of a pool.
template <class T, int N, bool kMax, bool kPacked = kMax && sizeof(T) == 1 && N % 4 == 0>
struct PoolTotals {
  using Total = Either<kMax || kIsFloat<T>, T, Either<(sizeof(T) < 4), i32, i64>>;
  Total totals[N];

  DEV PoolTotals() { fill<N>(totals, kMax ? lowest<T>() : T(0)); }
  DEV void add(const T* x, bool counts) {
    UNROLL
    for (int j = 0; j < N; ++j) {
      if (counts) totals[j] = kMax ? fn_max(totals[j], Total(x[j])) : totals[j] + x[j];
    }
  }
  DEV void finish(T* y, int count) const {
    UNROLL
    for (int j = 0; j < N; ++j) {
      if constexpr (kMax)
        y[j] = totals[j];
      else if constexpr (kIsFloat<T>)
        y[j] = totals[j] * (T(1) / count);
      else
        y[j] = T(totals[j] / count);
    }
  }
};

/// Bytes are compared two at a time, as the 16-bit floats that have their bits.
template <class T, int N>
struct PoolTotals<T, N, true, true> {
  static constexpr u32 kSigns = kIsSigned<T> ? 0x80808080 : 0;
  u32 totals[N / 4][2] = {};

  DEV void add(const T* x, bool counts) {
    u32 words[N / 4];
    memcpy(words, x, N);
    UNROLL
    for (int j = 0; j < N / 2; ++j) {
      const u32 pair = __byte_perm(words[j / 2] ^ kSigns, 0, !counts ? 0x4444 : j % 2 ? 0x4341 : 0x4240);
      u32& total = totals[j / 2][j % 2];
      if constexpr (KILN_ARCH >= 800)
        asm("max.f16x2 %0, %0, %1;" : "+r"(total) : "r"(pair));
      else
        total = __vmaxu2(total, pair);
    }
  }
  DEV void finish(T* y, int) const {
    u32 words[N / 4];
    UNROLL
    for (int j = 0; j < N / 4; ++j) words[j] = (totals[j][0] | totals[j][1] << 8) ^ kSigns;
    memcpy(y, words, N);
  }
};

template <int N, int kTaps, bool kMax, bool kCountPadding, int kRank, class T, class Read>
DEV void pool(const Axis (&axes)[kRank], int channels, u32 i, T* y, Read read) {
  int first[kRank];
  u32 rest = i / channels;
  UNROLL
  for (int d = kRank - 1; d >= 0; --d) {
    first[d] = int(rest % axes[d].out) * axes[d].stride - axes[d].pad;
    rest /= axes[d].out;
  }
  const int image = rest * axes[0].in * axes[0].pitch + i % channels;
  PoolTotals<T, N, kMax> totals;
  int counted = 0;
#pragma unroll(kTaps <= 16 ? kTaps : 4)
  for (int tap = 0; tap < kTaps; ++tap) {
    int at = image;
    u32 taps = tap;
    bool inside = true, padded = true;
    UNROLL
    for (int d = kRank - 1; d >= 0; --d) {
      const int position = first[d] + int(taps % axes[d].kernel) * axes[d].dilation;
      taps /= axes[d].kernel;
      inside &= u32(position) < u32(axes[d].in);
      padded &= position < axes[d].in + axes[d].pad_end;
      at += position * axes[d].pitch;
    }
    // A tap outside reads another pixel instead of branching, so that all the loads are in flight together.
    T x[N];
    if (axes[0].in * axes[0].pitch > 0) read(inside ? at : image, x);
    counted += kCountPadding ? padded : inside;
    totals.add(x, inside);
  }
  totals.finish(y, max(counted, 1));
}

enum class Interpolation { kNearest, kLinear, kCubic };
enum class Coordinates {
  kHalfPixel,
  kHalfPixelSymmetric,
  kPytorchHalfPixel,
  kAlignCorners,
  kAsymmetric,
  kTfHalfPixelForNearest,
  kCropAndResize
};
enum class Rounding { kRoundPreferFloor, kRoundPreferCeil, kFloor, kCeil };

struct ResizeMethod {
  Interpolation interpolation;
  Coordinates coordinates;
  Rounding rounding;
  bool exclude_outside, antialias;
  f64 cubic_a, extrapolation;
};

/// Coordinates are doubles and the scale stays a fraction, so that a tie between two pixels is exactly that.
struct ResizeAxis {
  int in, out;
  f64 numerator, denominator, start, end;
  bool rounds;  // Whether a stated scale picks a neighbour, which runtimes do in float32.

  DEV f64 unscaled(f64 x) const { return rounds ? f32(x / numerator) : x * denominator / numerator; }
  DEV f64 source(Coordinates coordinates, f64 x) const {
    if (in == out && numerator == denominator && start == 0 && end == 1) return x;
    if (coordinates == Coordinates::kCropAndResize) {
      const f64 extent = (end - start) * (in - 1);
      return __dmul_rn(start, in - 1) + (out == 1 ? extent / 2 : x * extent / (out - 1));
    }
    if (coordinates == Coordinates::kAlignCorners) return out == 1 ? 0 : x * (in - 1) / (out - 1);
    if (coordinates == Coordinates::kAsymmetric) return unscaled(x);
    if (coordinates == Coordinates::kTfHalfPixelForNearest) return unscaled(x + 0.5);
    if (coordinates == Coordinates::kPytorchHalfPixel && out == 1) return 0;
    return (coordinates == Coordinates::kHalfPixelSymmetric ? (in - unscaled(out)) / 2 : 0) + unscaled(x + 0.5) - 0.5;
  }
};

template <class T>
DEV T filter_weight(const ResizeMethod& method, T distance) {
  const T x = fabs(distance), a = T(method.cubic_a);
  if (method.interpolation != Interpolation::kCubic) return x < 1 ? 1 - x : 0;
  if (x <= 1) return ((a + 2) * x - (a + 3)) * x * x + 1;
  return x < 2 ? a * (((x - 5) * x + 8) * x - 4) : 0;
}

/// Resizes one axis, which has `inner` elements below it.
template <int N, class T, class Read>
DEV void resize(const ResizeAxis& axis, const ResizeMethod& method, int inner, u32 i, T* y, Read read) {
  const int base = i / inner / axis.out * axis.in * inner + i % inner;
  const f64 x = axis.source(method.coordinates, i / inner % axis.out);
  const auto read_at = [&](int position, T* values)
                           INLINED { read(base + max(0, min(position, axis.in - 1)) * inner, values); };
  if (axis.in == 0 || (method.coordinates == Coordinates::kCropAndResize && !(x >= 0 && x <= axis.in - 1))) {
    fill<N>(y, convert<T>(method.extrapolation));
  } else if (method.interpolation == Interpolation::kNearest) {
    const Rounding rule = method.rounding;
    const f64 tie = floor(x) + 0.5, at = axis.rounds && fabs(x - tie) <= 1e-6 ? tie : x;
    const f64 moved = rule == Rounding::kRoundPreferFloor  ? at - 0.5
                      : rule == Rounding::kRoundPreferCeil ? at + 0.5
                                                           : at;
    read_at(rule == Rounding::kRoundPreferFloor || rule == Rounding::kCeil ? __double2int_ru(moved)
                                                                           : __double2int_rd(moved),
            y);
  } else if constexpr (kIsFloat<T>) {
    // Antialiasing stretches the filter by the factor by which the axis shrinks.
    const f64 stretch = method.antialias ? fmax(axis.unscaled(1), 1.0) : 1;
    const int support = method.interpolation == Interpolation::kCubic ? 2 : 1;
    const int first = __double2int_rd(x - support * stretch) + 1;
    const T start = T(first - x), step = T(1 / stretch);
    T total = 0;
    fill<N>(y, 0);
    const auto add_tap = [&](int tap) INLINED {
      const bool excluded = method.exclude_outside && u32(first + tap) >= u32(axis.in);
      const T weight = excluded ? 0 : filter_weight(method, (start + tap) * step);
      T values[N];
      read_at(first + tap, values);
      total += weight;
      UNROLL
      for (int j = 0; j < N; ++j) y[j] += weight == 0 ? 0 : weight * values[j];
    };
    if (method.antialias || support > 1) {
      NO_UNROLL
      for (int tap = 0; tap < __double2int_ru(2 * support * stretch); ++tap) add_tap(tap);
    } else {
      add_tap(0), add_tap(1);
    }
    if ((method.antialias || method.exclude_outside) && total != 0) {
      UNROLL
      for (int j = 0; j < N; ++j) y[j] /= total;
    }
  }
}
