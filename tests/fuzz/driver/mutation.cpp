#include "fuzz/driver/mutation.hpp"

#include <cmath>
#include <cstdint>
#include <cstring>
#include <optional>
#include <protozero/buffer_string.hpp>
#include <protozero/varint.hpp>
#include <vector>

#include "kiln/error.hpp"
#include "support/json.hpp"

extern "C" std::size_t LLVMFuzzerMutate(std::uint8_t* data, std::size_t size, std::size_t capacity);

namespace kiln::fuzz {
namespace {

using Random = std::minstd_rand;

void mutate_blindly(std::string& bytes) {
  const std::size_t size = bytes.size();
  bytes.resize(size + 32);
  bytes.resize(LLVMFuzzerMutate(reinterpret_cast<std::uint8_t*>(bytes.data()), size, bytes.size()));
}

std::int64_t odd_integer(Random& random) {
  constexpr std::int64_t kEdges[] = {INT32_MAX, INT32_MIN, INT64_MAX,  INT64_MIN,
                                     1LL << 32, 1LL << 62, -INT64_MAX, 1 << 16};
  if (random() % 3 == 0) return kEdges[random() % std::size(kEdges)];
  return random() % 4 == 0 ? static_cast<std::int64_t>(random() % 30) : static_cast<std::int64_t>(random() % 9) - 3;
}

float odd_float(Random& random) {
  constexpr float kEdges[] = {0, -1, 0.5F, 1e-40F, 1e10F, 3e38F, -3e38F, INFINITY, NAN};
  return kEdges[random() % std::size(kEdges)];
}

/// Drops, repeats or swaps entries.
template <class List>
void rearrange(List& list, Random& random) {
  if (list.empty()) return;
  const std::size_t at = random() % list.size(), other = random() % list.size(), how = random() % 4;
  if (how == 0) return void(list.insert(list.begin() + at, typename List::value_type(list[other])));
  how == 1 ? std::swap(list[at], list[other]) : void(list.erase(list.begin() + at));
}

struct Field {
  std::uint64_t key = 0, integer = 0;
  std::string payload;
};

/// Nothing, unless all of `bytes` are fields.
std::optional<std::vector<Field>> fields_of(const std::string& bytes) try {
  std::vector<Field> fields;
  for (const char *at = bytes.data(), *end = at + bytes.size(); at != end;) {
    Field& field = fields.emplace_back(Field{protozero::decode_varint(&at, end)});
    const std::uint64_t type = field.key % 8;
    if (field.key < 8 || field.key >= 8 * 32 || (type > 2 && type != 5)) return std::nullopt;
    if (type == 0 || type == 2) field.integer = protozero::decode_varint(&at, end);
    const std::uint64_t size = type == 2 ? field.integer : type == 5 ? 4 : type * 8;
    if (size > static_cast<std::uint64_t>(end - at)) return std::nullopt;
    field.payload.assign(at, size);
    at += size;
  }
  return fields;
} catch (const protozero::exception&) {
  return std::nullopt;
}

/// Bytes that are no message: a name, packed numbers or a tensor's elements.
void mutate_leaf(std::string& bytes, const std::string& whole, Random& random) {
  const std::int64_t integer = odd_integer(random);
  const float real = odd_float(random);
  const std::size_t how = random() % 6;
  if (how == 0 && bytes.size() >= 8) {
    std::memcpy(&bytes[random() % (bytes.size() / 8) * 8], &integer, 8);
  } else if (how <= 2 && bytes.size() >= 4 && bytes.size() % 4 == 0) {
    std::memcpy(&bytes[random() % (bytes.size() / 4) * 4], how == 1 ? static_cast<const void*>(&real) : &integer, 4);
  } else if (how == 3) {
    bytes.resize(random() % (bytes.size() + 1));
    protozero::add_varint_to_buffer(&bytes, static_cast<std::uint64_t>(integer));
  } else if (how == 4) {
    // Another name from the file, which rewires the graph or changes an op.
    for (std::size_t at = random() % whole.size(); at + 2 < whole.size(); ++at) {
      const auto length = static_cast<unsigned char>(whole[at + 1]);
      if (whole[at] % 8 != 2 || whole[at] > 40 || length >= 64 || std::isalpha(whole[at + 2]) == 0) continue;
      return void(bytes = whole.substr(at + 2, length));
    }
  } else {
    mutate_blindly(bytes);
  }
}

void mutate_message(std::string& bytes, const std::string& whole, Random& random) {
  std::optional<std::vector<Field>> fields = fields_of(bytes);
  if (!fields || fields->empty()) return mutate_leaf(bytes, whole, random);
  // Half of the time, a field is as likely as it is long.
  Field* chosen = &(*fields)[random() % fields->size()];
  auto offset = static_cast<std::ptrdiff_t>(random() % bytes.size());
  for (Field& field : *fields) {
    if ((offset -= std::ssize(field.payload) + 2) >= 0) continue;
    if (bytes.size() > 200 || random() % 2 == 0) chosen = &field;
    break;
  }
  if (random() % 16 == 0) {
    rearrange(*fields, random);
  } else if (chosen->key % 8 == 2) {
    mutate_message(chosen->payload, whole, random);
  } else {
    const float real = odd_float(random);
    chosen->integer = static_cast<std::uint64_t>(odd_integer(random));
    if (!chosen->payload.empty()) std::memcpy(&chosen->payload[chosen->payload.size() - 4], &real, 4);
  }
  bytes.clear();
  for (const auto& [key, integer, payload] : *fields) {
    protozero::add_varint_to_buffer(&bytes, key);
    if (key % 8 == 0 || key % 8 == 2) protozero::add_varint_to_buffer(&bytes, key % 8 == 0 ? integer : payload.size());
    bytes += payload;
  }
}

void list_values(Json& json, std::vector<Json*>& values) {
  values.push_back(&json);
  if (!json.is_structured()) return;
  for (Json& child : json) list_values(child, values);
}

/// Numbers inside text are changed too, since MXNet and the command line write them there.
void mutate_text(std::string& text, Random& random) {
  const std::size_t first = text.find_first_of("0123456789", random() % (text.size() + 1));
  if (first == std::string::npos || random() % 4 == 0) return mutate_blindly(text);
  text.replace(first, text.find_first_not_of("0123456789", first) - first, std::to_string(odd_integer(random)));
}

void mutate_tree(Json& root, Random& random) {
  std::vector<Json*> values;
  list_values(root, values);
  Json& value = *values[random() % values.size()];
  const Json* other = values[random() % values.size()];
  for (int tries = 0; tries < 8 && other->type() != value.type(); ++tries) other = values[random() % values.size()];
  if (random() % 4 == 0 && other->size() < 16) {
    value = Json(*other);
  } else if (value.is_array()) {
    rearrange(value.get_ref<Json::array_t&>(), random);
  } else if (value.is_object() && !value.empty()) {
    value.erase(std::next(value.begin(), static_cast<std::ptrdiff_t>(random() % value.size())));
  } else if (value.is_string()) {
    mutate_text(value.get_ref<std::string&>(), random);
  } else {
    value = value.is_boolean()        ? Json(!value.get<bool>())
            : value.is_number_float() ? Json(odd_float(random))
                                      : Json(odd_integer(random));
  }
}

}  // namespace

void mutate(std::string& bytes, Random& random) try {
  if (bytes.empty() || random() % 10 == 0) return mutate_blindly(bytes);
  if (bytes[0] == '{') {
    Json root = parse_json(bytes, "");
    mutate_tree(root, random);
    bytes = root.dump(-1, ' ', false, Json::error_handler_t::replace);
  } else if ((bytes[0] & 0xe0) == 0xa0) {
    Json root = parse_cbor(bytes, "");
    mutate_tree(root, random);
    bytes.clear();
    Json::to_cbor(root, bytes);
  } else if (fields_of(bytes)) {
    mutate_message(bytes, std::string(bytes), random);
  } else {
    random() % 2 == 0 ? mutate_text(bytes, random) : mutate_leaf(bytes, std::string(bytes), random);
  }
} catch (const Error&) {
  mutate_blindly(bytes);
}

}  // namespace kiln::fuzz
