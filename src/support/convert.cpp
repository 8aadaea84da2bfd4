// Conversions between element types.
#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <type_traits>

#include "support/numeric.hpp"

namespace kiln {
namespace {

/// A float narrower than float32. Codes above `largest` are infinite or NaN.
struct NarrowFloat {
  unsigned sign, largest, nan;
  int mantissa_bits, bias;
  bool saturates;  // Else the code after `largest` is infinity.

  // The "fnuz" types spend negative zero on their one NaN.
  bool nan_is_negative_zero() const { return nan == sign; }

  double decode(unsigned code) const {
    const unsigned magnitude = code & (sign - 1);
    if (nan_is_negative_zero() && code == nan) return NAN;
    const int exponent = static_cast<int>(magnitude >> mantissa_bits);
    const unsigned mantissa = (magnitude & ((1U << mantissa_bits) - 1)) | (exponent ? 1U << mantissa_bits : 0);
    double value = std::ldexp(mantissa, std::max(exponent, 1) - bias - mantissa_bits);
    if (magnitude > largest) value = magnitude == largest + 1 && largest + 1 != nan ? INFINITY : NAN;
    return code & sign ? -value : value;
  }

  unsigned encode(double value) const {
    if (std::isnan(value)) return nan;
    const unsigned overflow = saturates ? largest : largest + 1;
    unsigned magnitude = overflow;
    if (std::isfinite(value)) {
      const int exponent = value == 0 ? 1 - bias : std::max(std::ilogb(value), 1 - bias);
      const auto steps = static_cast<unsigned>(std::nearbyint(std::ldexp(std::fabs(value), mantissa_bits - exponent)));
      magnitude = std::min((static_cast<unsigned>(exponent + bias - 1) << mantissa_bits) + steps, overflow);
    }
    return std::signbit(value) && !(magnitude == 0 && nan_is_negative_zero()) ? magnitude | sign : magnitude;
  }
};

NarrowFloat narrow_float(DType dtype) {
  switch (dtype) {
    case DType::kFloat16:
      return {0x8000, 0x7bff, 0x7e00, 10, 15, false};
    case DType::kBFloat16:
      return {0x8000, 0x7f7f, 0x7fc0, 7, 127, false};
    case DType::kFloat8E4M3FN:
      return {0x80, 0x7e, 0x7f, 3, 7, true};
    case DType::kFloat8E4M3FNUZ:
      return {0x80, 0x7f, 0x80, 3, 8, true};
    case DType::kFloat8E5M2:
      return {0x80, 0x7b, 0x7e, 2, 15, true};
    case DType::kFloat8E5M2FNUZ:
      return {0x80, 0x7f, 0x80, 2, 16, true};
    default:
      return {0x8, 0x7, 0x7, 1, 1, true};
  }
}

/// Calls `work` with a zero of the C++ type that stores `dtype`, which is not a narrow float.
template <class Work>
void with_storage_type(DType dtype, const Work& work) {
  switch (dtype) {
    case DType::kFloat32:
      return work(float{});
    case DType::kFloat64:
      return work(double{});
    case DType::kInt4:
    case DType::kInt8:
      return work(std::int8_t{});
    case DType::kInt16:
      return work(std::int16_t{});
    case DType::kInt32:
      return work(std::int32_t{});
    case DType::kInt64:
      return work(std::int64_t{});
    case DType::kUInt16:
      return work(std::uint16_t{});
    case DType::kUInt32:
      return work(std::uint32_t{});
    case DType::kUInt64:
      return work(std::uint64_t{});
    default:
      return work(std::uint8_t{});
  }
}

template <class From, class To, class Convert>
void convert_each(const void* from, void* to, std::int64_t count, const Convert& convert) {
  for (std::int64_t i = 0; i < count; ++i) {
    static_cast<To*>(to)[i] = static_cast<To>(convert(static_cast<const From*>(from)[i]));
  }
}

constexpr auto kUnchanged = [](auto value) { return value; };

/// As `encode`, for the weights of FP8 layers, of which a build rounds many millions.
std::uint8_t float_to_e4m3(float value) {
  if (std::isnan(value)) return 0x7f;
  const float magnitude = std::min(std::fabs(value), 448.0F);
  const auto bits = std::bit_cast<std::uint32_t>(magnitude);
  std::uint32_t code = (bits - (120U << 23) + 0x7ffffU + (bits >> 20 & 1)) >> 20;
  // Adding 2^14 leaves a subnormal's bits, rounded, at the bottom of the mantissa.
  if (magnitude < 0x1p-6F) code = std::bit_cast<std::uint32_t>(magnitude + 0x1p14F) & 15;
  return static_cast<std::uint8_t>(code | (std::bit_cast<std::uint32_t>(value) >> 24 & 0x80));
}

/// The seven low bits are those of a float16 that is 2^8 times too small.
float e4m3_to_float(std::uint8_t code) {
  if ((code & 0x7f) == 0x7f) return NAN;
  return half_to_float(static_cast<std::uint16_t>((code & 0x80) << 8 | (code & 0x7f) << 7)) * 0x1p8F;
}

bool is_narrow_float(DType dtype) { return is_float(dtype) && size_of(dtype) < 4; }

void widen_to_doubles(const void* from, DType type, double* to, std::int64_t count) {
  if (type == DType::kFloat16) return convert_each<std::uint16_t, double>(from, to, count, half_to_float);
  if (type == DType::kBFloat16) return convert_each<std::uint16_t, double>(from, to, count, bfloat16_to_float);
  if (is_fp8(type)) return convert_each<std::uint8_t, double>(from, to, count, e4m3_to_float);
  if (is_narrow_float(type)) {
    return convert_each<std::uint8_t, double>(from, to, count,
                                              [f = narrow_float(type)](unsigned code) { return f.decode(code); });
  }
  with_storage_type(type, [&]<class T>(T) { convert_each<T, double>(from, to, count, kUnchanged); });
}

void narrow_from_doubles(const double* from, void* to, DType type, std::int64_t count) {
  if (is_narrow_float(type)) {
    const auto encode = [f = narrow_float(type)](double value) { return f.encode(value); };
    return is_half(type) ? convert_each<double, std::uint16_t>(from, to, count, encode)
                         : convert_each<double, std::uint8_t>(from, to, count, encode);
  }
  if (type == DType::kBool) return convert_each<double, bool>(from, to, count, kUnchanged);
  const double low = lowest_of(type), high = highest_of(type);
  with_storage_type(type, [&]<class T>(T) {
    convert_each<double, T>(from, to, count, [=](double value) -> T {
      if constexpr (std::is_integral_v<T>) {
        // The largest 64-bit integers round up as doubles, and could not be converted back.
        if (sizeof(T) == 8 && value >= high) return std::numeric_limits<T>::max();
        return std::isnan(value) ? 0 : static_cast<T>(std::clamp(value, low, high));
      }
      return static_cast<T>(value);
    });
  });
}

void narrow_from_integers(const std::int64_t* from, void* to, DType type, std::int64_t count) {
  if (type == DType::kBool) return convert_each<std::int64_t, bool>(from, to, count, kUnchanged);
  if (type == DType::kInt4 || type == DType::kUInt4) {
    const int offset = type == DType::kInt4 ? 8 : 0;
    return convert_each<std::int64_t, std::int8_t>(from, to, count,
                                                   [=](std::int64_t v) { return ((v & 15) ^ offset) - offset; });
  }
  with_storage_type(type, [&]<class T>(T) { convert_each<std::int64_t, T>(from, to, count, kUnchanged); });
}

}  // namespace

float half_to_float(std::uint16_t bits) {
  const std::uint32_t magnitude = (bits & 0x7fffU) << 13, sign = (bits & 0x8000U) << 16;
  float value = std::bit_cast<float>(magnitude + (112U << 23));
  if (magnitude < 0x400U << 13) value = static_cast<float>(bits & 0x3ffU) * 0x1p-24F;
  if (magnitude >= 0x7c00U << 13) value = std::bit_cast<float>(magnitude | 0x7f800000U);
  return std::bit_cast<float>(std::bit_cast<std::uint32_t>(value) | sign);
}

std::uint16_t float_to_half(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const std::uint32_t magnitude = bits & 0x7fffffffU;
  std::uint32_t half = (magnitude - (112U << 23) + 0xfffU + (magnitude >> 13 & 1)) >> 13;
  // Adding 0.5 leaves a subnormal's bits, rounded, at the bottom of the mantissa.
  if (magnitude < 113U << 23) half = std::bit_cast<std::uint32_t>(std::fabs(value) + 0.5F) - 0x3f000000U;
  if (magnitude >= 143U << 23) half = magnitude > 0x7f800000U ? 0x7e00 : 0x7c00;
  return static_cast<std::uint16_t>(half | (bits >> 16 & 0x8000U));
}

float bfloat16_to_float(std::uint16_t bits) { return std::bit_cast<float>(std::uint32_t{bits} << 16); }

std::uint16_t float_to_bfloat16(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  return static_cast<std::uint16_t>(std::isnan(value) ? bits >> 16 | 0x40 : (bits + 0x7fffU + (bits >> 16 & 1)) >> 16);
}

void convert_elements(const void* from, DType from_type, void* to, DType to_type, std::int64_t count) {
  if (count == 0) return;
  if (from_type == to_type) {
    std::memmove(to, from, static_cast<std::size_t>(count) * size_of(to_type));
    return;
  }
  const auto is = [&](DType a, DType b) { return from_type == a && to_type == b; };
  if (is(DType::kFloat32, DType::kFloat16))
    return convert_each<float, std::uint16_t>(from, to, count, [](float v) { return float_to_half(v); });
  if (is(DType::kFloat16, DType::kFloat32))
    return convert_each<std::uint16_t, float>(from, to, count, [](std::uint16_t v) { return half_to_float(v); });
  if (is(DType::kFloat32, DType::kBFloat16))
    return convert_each<float, std::uint16_t>(from, to, count, float_to_bfloat16);
  if (is(DType::kFloat32, DType::kFloat8E4M3FN))
    return convert_each<float, std::uint8_t>(from, to, count, float_to_e4m3);

  constexpr std::int64_t kBlock = 512;
  for (std::int64_t done = 0; done < count; done += kBlock) {
    const std::int64_t part = std::min(kBlock, count - done);
    const void* source = static_cast<const char*>(from) + done * size_of(from_type);
    void* target = static_cast<char*>(to) + done * size_of(to_type);
    if (is_float(from_type) || is_float(to_type)) {
      double block[kBlock];
      widen_to_doubles(source, from_type, block, part);
      // Most doubles here came from floats, for which the bit-twiddling encoders are exact and far quicker.
      const bool fits_float =
          is_half(to_type) && std::all_of(block, block + part, [](double v) { return v == static_cast<float>(v); });
      if (fits_float) {
        convert_each<double, std::uint16_t>(block, target, part,
                                            to_type == DType::kFloat16 ? float_to_half : float_to_bfloat16);
      } else {
        narrow_from_doubles(block, target, to_type, part);
      }
    } else {
      std::int64_t block[kBlock];
      with_storage_type(from_type, [&]<class T>(T) { convert_each<T, std::int64_t>(source, block, part, kUnchanged); });
      narrow_from_integers(block, target, to_type, part);
    }
  }
}

double round_to(DType dtype, double value) {
  if (dtype == DType::kFloat32) return static_cast<float>(value);
  return is_narrow_float(dtype) ? narrow_float(dtype).decode(narrow_float(dtype).encode(value)) : value;
}

}  // namespace kiln
