// Element types, conversions, vector loads and stores, and the functions that generated programs call.
#pragma once

#include "device/common.cuh"

using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using f32 = float;
using f64 = double;
struct f16 {
  u16 bits;
};
struct bf16 {
  u16 bits;
};
/// Only from sm_90 on.
struct e4m3 {
  u8 bits;
};

template <class A, class B>
constexpr bool kSame = false;
template <class A>
constexpr bool kSame<A, A> = true;
template <class T>
constexpr bool kIsHalf = kSame<T, f16> || kSame<T, bf16>;
template <class T>
constexpr bool kIsNarrowFloat = kIsHalf<T> || kSame<T, e4m3>;
template <class T>
constexpr bool kIsFloat = kIsNarrowFloat<T> || kSame<T, f32> || kSame<T, f64>;
template <class T>
constexpr bool kIsSigned = kSame<T, i8> || kSame<T, i16> || kSame<T, i32> || kSame<T, i64>;

template <bool kFirst, class A, class B>
struct Choose {
  using Type = A;
};
template <class A, class B>
struct Choose<false, A, B> {
  using Type = B;
};
template <bool kFirst, class A, class B>
using Either = typename Choose<kFirst, A, B>::Type;

/// The type in which elements stored as T are computed.
template <class T>
using Wide = Either<kIsNarrowFloat<T>, f32, T>;
/// The type in which arithmetic on T wraps instead of overflowing.
template <class T>
using Wrapping = Either<kIsFloat<T>, T, Either<sizeof(T) == 8, u64, u32>>;

DEV f32 infinity() { return __int_as_float(0x7f800000); }

/// The ends of a computed type's range; infinite for floats.
template <class T>
DEV T highest() {
  if constexpr (kIsFloat<T>)
    return infinity();
  else
    return T(~0ull >> (64 - 8 * sizeof(T) + kIsSigned<T>));
}
template <class T>
DEV T lowest() {
  if constexpr (kIsFloat<T>)
    return -infinity();
  else
    return kIsSigned<T> ? T(-highest<T>() - 1) : T(0);
}

// ---- Conversions ----

/// Two FP8 numbers as two FP16 ones, which is exact.
DEV u32 widen_fp8_pair(u16 pair) {
  u32 halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
  return halves;
}

/// Ties go to even, and what is too large saturates.
DEV u16 pack_fp8_pair(f32 low, f32 high) {
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}

template <class T>
DEV Wide<T> widen(T x) {
  if constexpr (kSame<T, f16>) {
    f32 y;
    asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits));
    return y;
  } else if constexpr (kSame<T, bf16>) {
    return __uint_as_float(u32(x.bits) << 16);
  } else if constexpr (kSame<T, e4m3>) {
    return widen(f16{u16(widen_fp8_pair(x.bits))});
  } else {
    return x;
  }
}

/// A float rounded to the 16-bit type T, ties to even, with the instructions of sm_75.
template <class T>
DEV u16 rounded_bits(f32 x) {
  if constexpr (kSame<T, f16>) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return bits;
  } else {
    const u32 bits = __float_as_uint(x);
    return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
}

/// Two floats rounded to the 16-bit type T, `low` in the low half.
template <class T>
DEV u32 pack_pair(f32 low, f32 high) {
  u32 pair;
  if constexpr (KILN_ARCH < 800)
    pair = rounded_bits<T>(low) | u32(rounded_bits<T>(high)) << 16;
  else if constexpr (kSame<T, f16>)
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

/// As a Cast: integers wrap, floats truncate and saturate, NaN gives 0, and anything but zero is true.
template <class To, class From>
DEV To convert(From from) {
  const Wide<From> x = widen(from);
  if constexpr (kSame<To, From>) {
    return from;
  } else if constexpr (kIsHalf<To>) {
    return To{u16(pack_pair<To>(f32(x), 0))};
  } else if constexpr (kSame<To, e4m3>) {
    return To{u8(pack_fp8_pair(f32(x), 0))};
  } else if constexpr (kIsFloat<From> && !kIsFloat<To> && !kSame<To, bool>) {
    if (x != x) return 0;
    return x <= Wide<From>(lowest<To>()) ? lowest<To>() : x >= Wide<From>(highest<To>()) ? highest<To>() : To(x);
  } else {
    return To(x);
  }
}

/// The nearest integer of type To, ties to even; NaN gives 0.
template <class To, class From>
DEV To saturate(From x) {
  if constexpr (kSame<From, f32> && (kSame<To, i8> || kSame<To, u8>)) {
    int y;
    if constexpr (kSame<To, i8>)
      asm("cvt.rni.sat.s8.f32 %0, %1;" : "=r"(y) : "f"(x));
    else
      asm("cvt.rni.sat.u8.f32 %0, %1;" : "=r"(y) : "f"(x));
    return To(y);
  } else {
    return convert<To>(rint(x));
  }
}

// ---- Vectors ----

/// N neighbouring elements, aligned so that they move in as few instructions as possible. N is a power of two.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Vec {
  T at[N];
};

/// Copies through whole words: the compiler splits a copy of narrow elements into one access each.
template <class T, int N>
struct Words {
  static constexpr int kBytes = sizeof(T) * N;
  using Word =
      Either<kBytes >= 16, uint4, Either<kBytes == 8, uint2, Either<kBytes == 4, u32, Either<kBytes == 2, u16, u8>>>>;
  static constexpr int kCount = kBytes / sizeof(Word);
  union {
    Word words[kCount];
    u32 pairs[kBytes < 4 ? 1 : kBytes / 4];
    Vec<T, N> vec;
  };
};

template <int N, class T>
DEV Vec<T, N> load_raw(const T* from) {
  Words<T, N> data;
  UNROLL
  for (int i = 0; i < data.kCount; ++i) data.words[i] = reinterpret_cast<const typename Words<T, N>::Word*>(from)[i];
  return data.vec;
}

template <int N, class T>
DEV void store_raw(T* to, const Vec<T, N>& values) {
  Words<T, N> data;
  data.vec = values;
  UNROLL
  for (int i = 0; i < data.kCount; ++i) reinterpret_cast<typename Words<T, N>::Word*>(to)[i] = data.words[i];
}

/// Reads and widens N elements from an address that is aligned as a Vec of them.
template <int N, class T>
DEV void load(const T* from, Wide<T>* values) {
  const Vec<T, N> raw = load_raw<N>(from);
  UNROLL
  for (int i = 0; i < N; ++i) values[i] = widen(raw.at[i]);
}

/// Rounds and writes N elements to an address that is aligned as a Vec of them.
template <int N, class T, class From>
DEV void store(T* to, const From* values) {
  Words<T, N> data;
  if constexpr (kIsHalf<T> && N > 1) {
    UNROLL
    for (int i = 0; i < N / 2; ++i) data.pairs[i] = pack_pair<T>(values[2 * i], values[2 * i + 1]);
  } else if constexpr (kSame<T, e4m3> && N > 2) {
    UNROLL
    for (int i = 0; i < N; i += 4)
      data.pairs[i / 4] = pack_fp8_pair(values[i], values[i + 1]) | u32(pack_fp8_pair(values[i + 2], values[i + 3]))
                                                                        << 16;
  } else {
    UNROLL
    for (int i = 0; i < N; ++i) data.vec.at[i] = convert<T>(values[i]);
  }
  UNROLL
  for (int i = 0; i < data.kCount; ++i) reinterpret_cast<typename Words<T, N>::Word*>(to)[i] = data.words[i];
}

// ---- The functions of a program. The `quick` ones are well within the rounding of a 16-bit result. ----

DEV f32 quick_exp2(f32 x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
DEV f32 quick_reciprocal(f32 x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

constexpr f32 kLog2E = 1.44269504f;

template <class T>
DEV T fn_max(T a, T b) {
  if constexpr (kSame<T, f32> && KILN_ARCH >= 800)
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  else if (b > a || b != b)
    a = b;
  return a;
}
template <class T>
DEV T fn_min(T a, T b) {
  if constexpr (kSame<T, f32> && KILN_ARCH >= 800)
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  else if (b < a || b != b)
    a = b;
  return a;
}

template <class T>
DEV T fn_add(T a, T b) {
  return T(Wrapping<T>(a) + Wrapping<T>(b));
}
template <class T>
DEV T fn_sub(T a, T b) {
  return T(Wrapping<T>(a) - Wrapping<T>(b));
}
template <class T>
DEV T fn_mul(T a, T b) {
  return T(Wrapping<T>(a) * Wrapping<T>(b));
}
template <class T>
DEV T fn_neg(T x) {
  return T(-Wrapping<T>(x));
}
template <class T>
DEV T fn_abs(T x) {
  if constexpr (kIsFloat<T>)
    return fabs(x);
  else
    return x > 0 ? x : fn_neg(x);
}
template <class T>
DEV T fn_sign(T x) {
  return x > 0 ? T(1) : x == 0 || x != x ? x : T(-1);
}

template <class T>
DEV T fn_div(T a, T b) {
  if constexpr (kIsFloat<T>)
    return a / b;
  else
    return b == 0 ? T(0) : kIsSigned<T> && b == T(-1) ? fn_neg(a) : T(a / b);
}
template <class T>
DEV T fn_rem(T a, T b) {
  if constexpr (kIsFloat<T>)
    return fmod(a, b);
  else
    return b == 0 || (kIsSigned<T> && b == T(-1)) ? T(0) : T(a % b);
}
template <class T>
DEV T fn_mod(T a, T b) {
  const T rest = fn_rem(a, b);
  return rest != 0 && (rest > 0) != (b > 0) ? T(rest + b) : rest;
}
template <class T>
DEV T fn_pow(T a, T b) {
  if constexpr (kIsFloat<T>) {
    return b == 2 ? a * a : b == 3 ? a * a * a : pow(a, b);
  } else {
    if (kIsSigned<T> && i64(b) < 0) return a == 1 || a == T(-1) ? (b & 1 ? a : T(1)) : T(0);
    T result = 1;
    for (; b != 0; b >>= 1, a = fn_mul(a, a)) result = b & 1 ? fn_mul(result, a) : result;
    return result;
  }
}
template <class T>
DEV T fn_shift_left(T a, T b) {
  return u64(b) < 8 * sizeof(T) ? T(Wrapping<T>(a) << b) : T(0);
}
template <class T>
DEV T fn_shift_right(T a, T b) {
  return u64(b) < 8 * sizeof(T) ? T(a >> b) : T(kIsSigned<T> && i64(a) < 0 ? -1 : 0);
}

template <class T>
DEV T fn_sigmoid(T x) {
  return 1 / (1 + exp(-x));
}
template <class T>
DEV T fn_softplus(T x) {
  return fn_max(x, T(0)) + log1p(exp(-fabs(x)));
}
template <class T>
DEV T fn_gelu(T x) {
  return T(0.5) * x * erfc(x * T(-0.7071067811865476));
}
/// (1 + tanh(u)) / 2 is the sigmoid of 2u, which does not cancel for negative u.
template <class T>
DEV T gelu_tanh_argument(T x) {
  return x * (T(1.5957691216057308) + T(0.07135481627260025) * x * x);
}
template <class T>
DEV T fn_gelu_tanh(T x) {
  return x * fn_sigmoid(gelu_tanh_argument(x));
}

DEV f32 quick_exp(f32 x) { return quick_exp2(x * kLog2E); }
DEV f32 quick_sigmoid(f32 x) { return quick_reciprocal(1 + quick_exp2(x * -kLog2E)); }
DEV f32 quick_gelu_tanh(f32 x) { return x * quick_sigmoid(gelu_tanh_argument(x)); }
/// The polynomial is a minimax fit of log2 of the normal distribution's tail; the result is within 7e-6 of GELU.
DEV f32 quick_gelu(f32 x) {
  const f32 t = fminf(fabsf(x), 16);
  f32 p = -0.000376570851f * t + 0.00634534206f;
  p = p * t - 0.0498923383f;
  p = p * t - 0.461995177f;
  p = p * t - 1.15011386f;
  p = p * t - 1.00005577f;
  return fn_max(x, 0.0f) - t * quick_exp2(p);
}
