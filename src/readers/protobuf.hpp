// Protocol buffers, read by field number and in place.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "kiln/tensor.hpp"

namespace kiln {

/// A view of one encoded message; the bytes must outlive it and all that it returns. Each call scans the message's own
/// fields, without descending. Damage, or a field of another wire type than the one asked for, is refused.
class Message {
 public:
  Message() = default;
  explicit Message(std::string_view bytes) : bytes_(bytes) {}

  std::string_view encoded() const { return bytes_; }
  bool has(int field) const;
  /// The number of every field, in the file's order.
  std::vector<int> field_numbers() const;

  // Single fields. If one is repeated, the last counts.
  /// An int32, int64, uint64, bool or enum.
  std::int64_t integer(int field, std::int64_t fallback = 0) const;
  float float32(int field, float fallback = 0) const;
  double float64(int field, double fallback = 0) const;
  /// A string or bytes; empty if absent.
  std::string_view text(int field) const;
  std::string string(int field) const { return std::string(text(field)); }
  Message message(int field) const { return Message(text(field)); }

  // Repeated fields; numbers may be packed or not.
  Ints integers(int field) const;
  std::vector<float> float32s(int field) const;
  std::vector<double> float64s(int field) const;
  std::vector<std::string_view> texts(int field) const;
  std::vector<std::string> strings(int field) const;
  /// A map's entries are messages too, with the key in field 1 and the value in field 2.
  std::vector<Message> messages(int field) const;

 private:
  std::string_view bytes_;
};

/// The start of a field, for telling formats apart.
struct FieldHead {
  int number = 0;
  bool delimited = false;     ///< Whether it is a message, a string or packed numbers.
  std::uint64_t integer = 0;  ///< A varint's value.
  std::string_view payload;   ///< A delimited field's bytes, as far as the file has them.
};

/// Up to `limit` fields from the start of `bytes`. Never refuses: it stops at damage, after a field that is cut short.
std::vector<FieldHead> leading_fields(std::string_view bytes, std::size_t limit);

}  // namespace kiln
