// Copies a caller's tensor, of any strides and type, into a row-major one of an input's type. Types are known only at
// run time, so that an engine holds this one kernel for them all.
#pragma once

#include "device/scalar.cuh"
#include "ops/conversion/conversion_parameters.cuh"

// In the order of DType.
// clang-format off
#define FOR_EACH_TYPE(X) X(0, f32) X(1, f16) X(2, bf16) X(3, f64) X(4, i8) X(5, i16) X(6, i32) X(7, i64) X(8, u8) \
                         X(9, u16) X(10, u32) X(11, u64) X(12, bool)
// clang-format on

template <class Index>
DEV i64 source_offset(const ConversionParameters& p, Index index) {
  i64 offset = 0;
  NO_UNROLL
  for (int axis = p.rank - 1; axis > 0; --axis) {
    const Index outer = index / Index(p.shape[axis]);
    offset += i64(index - outer * Index(p.shape[axis])) * p.strides[axis];
    index = outer;
  }
  return offset + i64(index) * p.strides[0];
}

template <class T>
DEV void move_element(const ConversionParameters& p, i64 offset, i64 index) {
  static_cast<T*>(p.to)[index] = static_cast<const T*>(p.from)[offset];
}

/// Whether the value surely survived: a float may be rounded, but must stay finite.
template <class T>
DEV bool store_converted(void* to, i64 index, f64 value, bool from_float) {
  const T result = convert<T>(value);
  static_cast<T*>(to)[index] = result;
  const f64 stored = f64(widen(result));
  if (from_float && kIsFloat<T>) return isfinite(stored) || !isfinite(value);
  // From here on, a double does not hold every integer.
  return stored == value && fabs(value) < 9007199254740992.0;
}

extern "C" __global__ void __launch_bounds__(kConversionThreads)
    convert_input(const __grid_constant__ ConversionParameters p) {
  wait_for_previous_kernel();
  release_next_kernel();
  const i64 index = i64(blockIdx.x) * kConversionThreads + threadIdx.x;
  if (index >= p.count) return;
  const i64 offset = p.count >> 32 ? source_offset<u64>(p, index) : source_offset<u32>(p, index);
  if (p.from_type == p.to_type) {
    if (p.element_bytes == 1) move_element<u8>(p, offset, index);
    if (p.element_bytes == 2) move_element<u16>(p, offset, index);
    if (p.element_bytes == 4) move_element<u32>(p, offset, index);
    if (p.element_bytes == 8) move_element<u64>(p, offset, index);
    return;
  }
  f64 value = 0;
  bool from_float = false, survived = true;
#define LOAD(code, T)                                                                    \
  case code:                                                                             \
    value = f64(widen(static_cast<const T*>(p.from)[offset])), from_float = kIsFloat<T>; \
    break;
#define STORE(code, T)                                             \
  case code:                                                       \
    survived = store_converted<T>(p.to, index, value, from_float); \
    break;
  switch (p.from_type) { FOR_EACH_TYPE(LOAD) }
  switch (p.to_type) { FOR_EACH_TYPE(STORE) }
  if (!survived && p.doubt) *p.doubt = 1;
}
