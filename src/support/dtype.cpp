// What each element type is called, and what it can hold.
#include <array>
#include <limits>

#include "support/numeric.hpp"

namespace kiln {
namespace {

enum class Family { kFloat, kInteger, kBool };

struct DTypeFacts {
  std::string_view name;
  std::size_t size;
  Family family;
  double lowest, highest;
};

constexpr DTypeFacts float_facts(std::string_view name, std::size_t size, double highest) {
  return {name, size, Family::kFloat, -highest, highest};
}

template <class T>
constexpr DTypeFacts integer_facts(std::string_view name) {
  using Limits = std::numeric_limits<T>;
  return {name, sizeof(T), Family::kInteger, static_cast<double>(Limits::min()), static_cast<double>(Limits::max())};
}

// In DType's order.
constexpr std::array kDTypes = {
    float_facts("float32", 4, std::numeric_limits<float>::max()),
    float_facts("float16", 2, 65504),
    float_facts("bfloat16", 2, 0x1.fep127),
    float_facts("float64", 8, std::numeric_limits<double>::max()),
    integer_facts<std::int8_t>("int8"),
    integer_facts<std::int16_t>("int16"),
    integer_facts<std::int32_t>("int32"),
    integer_facts<std::int64_t>("int64"),
    integer_facts<std::uint8_t>("uint8"),
    integer_facts<std::uint16_t>("uint16"),
    integer_facts<std::uint32_t>("uint32"),
    integer_facts<std::uint64_t>("uint64"),
    DTypeFacts{"bool", 1, Family::kBool, 0, 1},
    DTypeFacts{"int4", 1, Family::kInteger, -8, 7},
    DTypeFacts{"uint4", 1, Family::kInteger, 0, 15},
    float_facts("float8_e4m3fn", 1, 448),
    float_facts("float8_e4m3fnuz", 1, 240),
    float_facts("float8_e5m2", 1, 57344),
    float_facts("float8_e5m2fnuz", 1, 57344),
    float_facts("float4_e2m1fn", 1, 6),
};

const DTypeFacts& facts(DType dtype) { return kDTypes[static_cast<std::size_t>(dtype)]; }

}  // namespace

std::string_view to_string(DType dtype) { return facts(dtype).name; }
std::size_t size_of(DType dtype) { return facts(dtype).size; }
bool is_float(DType dtype) { return facts(dtype).family == Family::kFloat; }
bool is_integer(DType dtype) { return facts(dtype).family == Family::kInteger; }
bool is_signed(DType dtype) { return facts(dtype).lowest < 0; }
double lowest_of(DType dtype) { return facts(dtype).lowest; }
double highest_of(DType dtype) { return facts(dtype).highest; }

std::optional<DType> parse_dtype(std::string_view name) {
  for (std::size_t i = 0; i < kDTypes.size(); ++i) {
    if (kDTypes[i].name == name) return static_cast<DType>(i);
  }
  return std::nullopt;
}

}  // namespace kiln
