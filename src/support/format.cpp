#include "support/format.hpp"

// The one definition of fmt's functions in the library.
#include <fmt/format-inl.h>

#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

#include "support/text.hpp"

// fmt declares these `extern template`, and leaves them to its own library.
template auto fmt::detail::thousands_sep_impl<char>(locale_ref) -> thousands_sep_result<char>;
template char fmt::detail::decimal_point_impl<char>(locale_ref);

namespace kiln {
namespace {

std::size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<std::size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    std::size_t diagonal = row[0]++;
    for (std::size_t j = 1; j <= b.size(); ++j) {
      const std::size_t best = std::min({row[j] + 1, row[j - 1] + 1, diagonal + (letter == b[j - 1] ? 0 : 1)});
      diagonal = std::exchange(row[j], best);
    }
  }
  return row.back();
}

}  // namespace

std::string format_packed(fmt::string_view pattern, fmt::format_args arguments) {
  return fmt::vformat(pattern, arguments);
}

// Every message is made printable here too, in case a name went into it as it came.
void throw_value_error(fmt::string_view pattern, fmt::format_args arguments) {
  throw ValueError(printable_lines(fmt::vformat(pattern, arguments)));
}

void throw_error(fmt::string_view pattern, fmt::format_args arguments) {
  throw Error(printable_lines(fmt::vformat(pattern, arguments)));
}

std::string to_string(std::span<const std::int64_t> values) {
  std::string text = "[";
  for (const std::int64_t value : values) text += (text.size() > 1 ? ", " : "") + std::to_string(value);
  return text + "]";
}

std::string join(std::span<const std::string> parts, std::string_view separator) {
  std::string text;
  for (std::size_t i = 0; i < parts.size(); ++i) text.append(i ? separator : "").append(parts[i]);
  return text;
}

std::string lowercase(std::string_view text) {
  std::string result(text);
  for (char& letter : result) {
    if (letter >= 'A' && letter <= 'Z') letter = static_cast<char>(letter - 'A' + 'a');
  }
  return result;
}

bool names_tensor(std::string_view given, std::string_view name) {
  return given == name || (name.ends_with(":0") && given == name.substr(0, name.size() - 2));
}

std::string format_bytes(std::size_t bytes) {
  if (bytes < 1024) return format("{} B", bytes);
  auto amount = static_cast<double>(bytes) / 1024;
  for (const char* unit : {"KiB", "MiB", "GiB"}) {
    if (amount < 1024) return format("{:.1f} {}", amount, unit);
    amount /= 1024;
  }
  return format("{:.1f} TiB", amount);
}

std::string suggestion(std::string_view name, std::span<const std::string> candidates) {
  const std::string wanted = lowercase(name.substr(0, 256));
  std::size_t least = wanted.size() / 2 + 1;
  const std::string* nearest = nullptr;
  for (const std::string& candidate : candidates) {
    const std::string known = lowercase(candidate.substr(0, 256));
    const bool is_cut_short = wanted.size() > 3 && known.size() > wanted.size() && known.starts_with(wanted);
    const std::size_t distance = std::min(edit_distance(wanted, known), is_cut_short ? 2 : least);
    if (distance < least) least = distance, nearest = &candidate;
  }
  return nearest ? format(" Did you mean '{}'?", printable(*nearest)) : "";
}

}  // namespace kiln
