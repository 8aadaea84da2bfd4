#include "readers/protobuf.hpp"

#include <algorithm>
#include <bit>
#include <cstring>
#include <protozero/types.hpp>
#include <protozero/varint.hpp>

#include "support/format.hpp"

namespace kiln {
namespace {

using WireType = protozero::pbf_wire_type;

struct WireField {
  int number = 0;
  WireType type = WireType::unknown;
  std::uint64_t integer = 0;
  std::string_view payload;   ///< Of any field but a varint.
  std::uint64_t missing = 0;  ///< How many of the payload's bytes lie past the end.
};

[[noreturn]] void refuse_damaged(const std::string& cause) { refuse("the protobuf data is damaged: {}", cause); }

std::uint64_t take_varint(std::string_view& rest) {
  const char* next = rest.data();
  try {
    const std::uint64_t value = protozero::decode_varint(&next, rest.data() + rest.size());
    rest.remove_prefix(static_cast<std::size_t>(next - rest.data()));
    return value;
  } catch (const protozero::exception&) {
    refuse_damaged("a number is truncated or too long");
  }
}

// protozero's own reader cuts lengths to 32 bits and only asserts wire types, so fields are framed here.
WireField take_field(std::string_view& rest) {
  constexpr std::uint64_t kLargestNumber = (1U << 29U) - 1;
  const std::uint64_t key = take_varint(rest), number = key >> 3U;
  if (number == 0 || number > kLargestNumber) refuse_damaged(format("{} is not a field number", number));
  WireField field{static_cast<int>(number), static_cast<WireType>(key & 7U)};
  std::uint64_t size = 0;
  switch (field.type) {
    case WireType::varint:
      field.integer = take_varint(rest);
      return field;
    case WireType::fixed32:
      size = 4;
      break;
    case WireType::fixed64:
      size = 8;
      break;
    case WireType::length_delimited:
      size = take_varint(rest);
      break;
    default:
      refuse_damaged(format("field {} has the unknown wire type {}", number, key & 7U));
  }
  field.payload = rest.substr(0, std::min<std::uint64_t>(size, rest.size()));
  field.missing = size - field.payload.size();
  rest.remove_prefix(field.payload.size());
  return field;
}

template <class Visitor>
void for_each_field(std::string_view rest, const Visitor& visitor) {
  while (!rest.empty()) {
    const WireField field = take_field(rest);
    if (field.missing > 0) {
      refuse("the protobuf data is truncated or damaged: field {} runs {} bytes past the end", field.number,
             field.missing);
    }
    visitor(field);
  }
}

/// Every occurrence of a field, which must have wire type `type` or be packed.
std::vector<WireField> find_fields(std::string_view bytes, int number, WireType type, bool may_be_packed = false) {
  std::vector<WireField> found;
  for_each_field(bytes, [&](const WireField& field) {
    if (field.number != number) return;
    if (field.type != type && !(may_be_packed && field.type == WireType::length_delimited)) {
      refuse_damaged(
          format("field {} has wire type {}, not {}", number, static_cast<int>(field.type), static_cast<int>(type)));
    }
    found.push_back(field);
  });
  return found;
}

template <class T>
std::vector<T> fixed_values(std::string_view bytes, int number, bool may_be_packed) {
  static_assert(std::endian::native == std::endian::little);
  const WireType type = sizeof(T) == 4 ? WireType::fixed32 : WireType::fixed64;
  std::vector<T> values;
  for (const WireField& field : find_fields(bytes, number, type, may_be_packed)) {
    if (field.payload.size() % sizeof(T) != 0) refuse_damaged(format("field {} ends inside a number", number));
    if (field.payload.empty()) continue;
    const std::size_t before = values.size();
    values.resize(before + field.payload.size() / sizeof(T));
    std::memcpy(values.data() + before, field.payload.data(), field.payload.size());
  }
  return values;
}

}  // namespace

bool Message::has(int field) const {
  bool found = false;
  for_each_field(bytes_, [&](const WireField& each) { found = found || each.number == field; });
  return found;
}

std::vector<int> Message::field_numbers() const {
  std::vector<int> numbers;
  for_each_field(bytes_, [&](const WireField& each) { numbers.push_back(each.number); });
  return numbers;
}

std::int64_t Message::integer(int field, std::int64_t fallback) const {
  const auto found = find_fields(bytes_, field, WireType::varint);
  return found.empty() ? fallback : static_cast<std::int64_t>(found.back().integer);
}

float Message::float32(int field, float fallback) const {
  const auto values = fixed_values<float>(bytes_, field, false);
  return values.empty() ? fallback : values.back();
}

double Message::float64(int field, double fallback) const {
  const auto values = fixed_values<double>(bytes_, field, false);
  return values.empty() ? fallback : values.back();
}

std::string_view Message::text(int field) const {
  const auto found = find_fields(bytes_, field, WireType::length_delimited);
  return found.empty() ? bytes_.substr(0, 0) : found.back().payload;
}

Ints Message::integers(int field) const {
  Ints values;
  for (WireField& each : find_fields(bytes_, field, WireType::varint, true)) {
    if (each.type == WireType::varint) values.push_back(static_cast<std::int64_t>(each.integer));
    while (!each.payload.empty()) values.push_back(static_cast<std::int64_t>(take_varint(each.payload)));
  }
  return values;
}

std::vector<float> Message::float32s(int field) const { return fixed_values<float>(bytes_, field, true); }
std::vector<double> Message::float64s(int field) const { return fixed_values<double>(bytes_, field, true); }

std::vector<std::string_view> Message::texts(int field) const {
  std::vector<std::string_view> values;
  for (const WireField& each : find_fields(bytes_, field, WireType::length_delimited)) values.push_back(each.payload);
  return values;
}

std::vector<std::string> Message::strings(int field) const {
  const auto views = texts(field);
  return std::vector<std::string>(views.begin(), views.end());
}

std::vector<Message> Message::messages(int field) const {
  const auto views = texts(field);
  return std::vector<Message>(views.begin(), views.end());
}

std::vector<FieldHead> leading_fields(std::string_view bytes, std::size_t limit) {
  std::vector<FieldHead> heads;
  try {
    while (!bytes.empty() && heads.size() < limit) {
      const WireField field = take_field(bytes);
      heads.push_back({field.number, field.type == WireType::length_delimited, field.integer, field.payload});
    }
  } catch (const ValueError&) {
    return heads;
  }
  return heads;
}

}  // namespace kiln
