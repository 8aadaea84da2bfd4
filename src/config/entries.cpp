#include "config/entries.hpp"

#include <unistd.h>

#include <algorithm>
#include <set>

#include "config/setting_values.hpp"
#include "support/format.hpp"
#include "support/text.hpp"

namespace kiln {
namespace {

/// Without the blanks and quotes that an environment file leaves around a value.
std::string_view bare(std::string_view text) {
  text = trimmed(without_byte_order_mark(text));
  const bool quoted =
      text.size() > 1 && (text[0] == '"' || text[0] == '\'') && text.find(text[0], 1) == text.size() - 1;
  return quoted ? text.substr(1, text.size() - 2) : text;
}

template <class T>
T read_as(const std::string& key, const std::string& text) {
  T value{};
  with_context([&] { return key; }, [&] { setting::read(Json(text), value); });
  return value;
}

Json parse_object(std::string_view json) {
  std::set<std::string> keys;
  Json object = parse_json(json, "the JSON", [&](const std::string& key) {
    if (!keys.insert(lowercase(key)).second) refuse("'{}' is given twice", printable(key));
  });
  if (!object.is_object()) refuse("the JSON must be an object, such as {{\"max_batch_size\": 8}}");
  return object;
}

}  // namespace

bool Entry::as_flag() const { return read_as<bool>(spelled, text); }
std::int64_t Entry::as_integer() const { return read_as<std::int64_t>(spelled, text); }

std::vector<std::string> Entry::as_words() const {
  std::vector<std::string> words;
  if (!is_json && !text.starts_with('[')) {
    for (std::size_t at = 0; at <= text.size();) {
      const std::size_t end = std::min(text.find(',', at), text.size());
      words.emplace_back(bare(std::string_view(text).substr(at, end - at)));
      at = end + 1;
    }
    return words;
  }
  const Json list = parse_json(text, spelled);
  const auto is_word = [](const Json& item) { return item.is_string() || item.is_null(); };
  if (!list.is_array() || !std::all_of(list.begin(), list.end(), is_word)) {
    refuse("'{}' must be a list of names, not {}", spelled, printable(text));
  }
  for (const Json& item : list) words.push_back(item.is_null() ? "" : item.get<std::string>());
  return words;
}

std::vector<Ints> Entry::as_shapes() const {
  std::vector<Ints> shapes;
  if (text == "[]") return shapes;
  bool open = false;
  for (std::size_t at = 0; at < text.size();) {
    const std::size_t end = std::min(text.find_first_of("[](), \t\"'", at), text.size());
    if (end == at) {
      const char mark = text[at++];
      if (mark == '[' || mark == '(') {
        if (!open || !shapes.back().empty()) shapes.emplace_back();
        open = true;
      }
      if (mark == ']' || mark == ')') open = false;
      continue;
    }
    const std::string word = lowercase(text.substr(at, end - at));
    const std::int64_t size =
        word == "null" || word == "none" || word == "?" ? -1 : read_as<std::int64_t>(spelled, word);
    if (!open || size < -1) {
      refuse("'{}' is written like [[3, 224, 224], [10]], not {}", spelled, printable(text));
    }
    shapes.back().push_back(size);
    at = end;
  }
  return shapes;
}

Entries read_json_entries(std::string_view json) {
  Entries entries;
  const Json object = parse_object(json);
  for (auto item = object.begin(); item != object.end(); ++item) {
    std::string text = item->is_string() ? item->get<std::string>() : item->is_null() ? "" : item->dump();
    if (lowercase(item.key()) == "preprocess" && item->is_object()) text = parse_in_order(json)[item.key()].dump();
    entries[lowercase(item.key())] = {printable(item.key()), text, !item->is_string()};
  }
  return entries;
}

Entries read_variables(const Variables& variables, std::string_view prefix, const std::vector<std::string>& keys) {
  Entries entries;
  for (const auto& [name, value] : variables) {
    const std::string lower = lowercase(bare(name));
    if (!lower.starts_with(prefix) || bare(value).empty()) continue;
    const std::string key = lower.substr(prefix.size());
    if (std::find(keys.begin(), keys.end(), key) == keys.end()) continue;
    const auto [entry, is_new] = entries.emplace(key, Entry{std::string(bare(name)), std::string(bare(value))});
    if (!is_new && entry->second.text != bare(value)) refuse("'{}' and '{}' differ", entry->second.spelled, name);
  }
  return entries;
}

Variables process_variables() {
  Variables variables;
  for (char** each = environ; *each != nullptr; ++each) {
    const std::string_view line = *each;
    const std::size_t equals = line.find('=');
    if (equals != std::string_view::npos) variables.emplace(line.substr(0, equals), line.substr(equals + 1));
  }
  return variables;
}

}  // namespace kiln
