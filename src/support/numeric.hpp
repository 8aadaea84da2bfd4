// Element conversions. Narrowing a float rounds to nearest, ties to even.
#pragma once

#include <cstdint>

#include "kiln/tensor.hpp"

namespace kiln {

float half_to_float(std::uint16_t bits);
std::uint16_t float_to_half(float value);
float bfloat16_to_float(std::uint16_t bits);
std::uint16_t float_to_bfloat16(float value);

/// Converts `count` elements as a Cast does: integers wrap, floats truncate towards zero and saturate (NaN gives 0),
/// anything but zero is true, and 8- and 4-bit floats saturate.
void convert_elements(const void* from, DType from_type, void* to, DType to_type, std::int64_t count);

/// The nearest value that the float type `dtype` holds.
double round_to(DType dtype, double value);

/// Infinities and NaN are left out.
float largest_finite_magnitude(std::span<const float> elements);
/// Whether a finite element of `from` is not finite in `to`, which holds the same elements in another float type.
bool has_overflowed(const Tensor& from, const Tensor& to);

bool is_signed(DType dtype);
/// float16 or bfloat16.
inline bool is_half(DType dtype) { return dtype == DType::kFloat16 || dtype == DType::kBFloat16; }
/// int8 or uint8.
inline bool is_8bit(DType dtype) { return dtype == DType::kInt8 || dtype == DType::kUInt8; }
/// E4M3, the one 8-bit float that products take.
inline bool is_fp8(DType dtype) { return dtype == DType::kFloat8E4M3FN; }
/// The operand types of INT8 and FP8 layers, whose elements mean something only with a scale.
inline bool is_quantized_type(DType dtype) { return is_8bit(dtype) || is_fp8(dtype); }

/// The finite range of a type.
double lowest_of(DType dtype);
double highest_of(DType dtype);

/// Copies between host views of one shape and type, whatever their strides.
void copy_elements(const TensorView& from, const TensorView& to);

bool same_contents(const Tensor& a, const Tensor& b);

constexpr std::int64_t ceil_div(std::int64_t a, std::int64_t b) { return (a + b - 1) / b; }
constexpr std::int64_t round_up(std::int64_t a, std::int64_t b) { return ceil_div(a, b) * b; }

}  // namespace kiln
