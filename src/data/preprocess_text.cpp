// The text forms of Preprocess.
#include "data/preprocess_text.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <set>
#include <utility>

#include "kiln/data.hpp"
#include "support/format.hpp"
#include "support/json.hpp"
#include "support/text.hpp"

namespace kiln {
namespace {

/// Each step with the words of its value.
using PreprocessWords = std::vector<std::pair<std::string, std::vector<std::string>>>;

constexpr double kMaxImageSide = 1 << 16;

PreprocessWords words_of_json(std::string_view text) {
  std::vector<std::string> keys;
  const Json object = parse_json(text, "preprocess", [&](const std::string& key) { keys.push_back(key); });
  PreprocessWords steps;
  for (const std::string& key : keys) {
    const Json& value = object.at(key);
    std::vector<std::string> words;
    for (const Json& item : value.is_array() ? value : Json::array({value})) {
      words.push_back(lowercase(item.is_string() ? item.get<std::string>() : item.dump()));
    }
    steps.emplace_back(lowercase(key), std::move(words));
  }
  return steps;
}

/// A comma ends a value, and "=" starts a step.
PreprocessWords words_of_list(std::string_view text) {
  PreprocessWords steps;
  for (std::string_view rest = text; !rest.empty();) {
    std::string_view item = rest.substr(0, rest.find(','));
    rest.remove_prefix(std::min(rest.size(), item.size() + 1));
    if (const std::size_t equals = item.find('='); equals != std::string_view::npos) {
      steps.push_back({lowercase(trimmed(item.substr(0, equals))), {}});
      item.remove_prefix(equals + 1);
    }
    if (steps.empty()) refuse("preprocess is written like resize=256,crop=224,scale=1/255, not '{}'", printable(text));
    if (!trimmed(item).empty()) steps.back().second.push_back(lowercase(trimmed(item)));
  }
  return steps;
}

PreprocessWords preprocess_words(std::string_view text) {
  text = trimmed(text);
  PreprocessWords steps = text.starts_with('{') ? words_of_json(text) : words_of_list(text);
  std::set<std::string> seen;
  for (const auto& [key, words] : steps) {
    if (!seen.insert(key).second) refuse("preprocess names '{}' twice", printable(key));
  }
  return steps;
}

/// Each word is a number or a fraction; a size may be two numbers joined by "x".
std::vector<double> preprocess_numbers(const std::string& key, const std::vector<std::string>& words) {
  std::vector<double> numbers;
  for (const std::string& word : words) {
    const char* const end = word.data() + word.size();
    double divisor = 1;
    std::from_chars_result parsed = std::from_chars(word.data(), end, numbers.emplace_back());
    if (parsed.ec == std::errc() && (*parsed.ptr == '/' || *parsed.ptr == 'x')) {
      parsed = std::from_chars(parsed.ptr + 1, end, *parsed.ptr == '/' ? divisor : numbers.emplace_back());
    }
    if (parsed.ec != std::errc() || parsed.ptr != end || !std::isfinite(numbers.back() /= divisor)) {
      refuse("preprocess: '{}' in {} is not a number", printable(word), key);
    }
  }
  return numbers;
}

Ints preprocess_size(const std::string& key, const std::vector<double>& numbers) {
  const auto is_side = [](double side) { return side >= 1 && side <= kMaxImageSide && side == std::floor(side); };
  if (numbers.size() > 2 || !std::all_of(numbers.begin(), numbers.end(), is_side)) {
    refuse("preprocess: {} takes a side, or a height and a width, from 1 to {}", key, kMaxImageSide);
  }
  return {numbers.begin(), numbers.end()};
}

/// In the order in which they are applied. `channel_order` says which order `mean` and `std` have, wherever it stands.
std::vector<std::string> step_names() {
  return {"resize", "crop", "letterbox", "scale", "mean", "std", "channel_order"};
}

/// Sizes and arithmetic give the same result whichever comes first, so only the order within each matters.
void check_step_order(const PreprocessWords& written) {
  const std::vector<std::string> names = step_names();
  constexpr std::ptrdiff_t kGroup = 3;
  std::array<std::ptrdiff_t, 3> latest{};
  for (const auto& [key, words] : written) {
    if (words[0] == "null") continue;
    const std::ptrdiff_t place = std::ranges::find(names, key) - names.begin();
    std::ptrdiff_t& before = latest.at(place / kGroup);
    if (place < before) {
      refuse("preprocess has {0} before {1}, but {1} is applied first. {2}", names[before], key,
             place < kGroup ? "Write resize, crop and letterbox in this order"
                            : "A pixel becomes (pixel * scale - mean) / std, so write them in this order; to subtract "
                              "first and then divide, write mean and std alone");
    }
    before = place;
  }
}

Preprocess steps_of(const PreprocessWords& written) {
  const std::vector<std::string> keys = step_names();
  Preprocess steps;
  bool names_scale = false;
  for (const auto& [key, words] : written) {
    if (std::find(keys.begin(), keys.end(), key) == keys.end()) {
      refuse("preprocess has no step '{}'; it has {}.{}", printable(key), join(keys), suggestion(key, keys));
    }
    if (words.empty()) refuse("preprocess: {} has no value", key);
    if (words.size() == 1 && words[0] == "null") continue;
    if (key == "channel_order") {
      steps.channel_order = join(words);
      if (steps.channel_order != "rgb" && steps.channel_order != "bgr") refuse("preprocess: {} is rgb or bgr", key);
      continue;
    }
    const std::vector<double> numbers = preprocess_numbers(key, words);
    if (key == "scale") {
      if (numbers.size() != 1) refuse("preprocess: scale takes one number");
      steps.scale = numbers[0];
      names_scale = true;
    } else if (key == "mean" || key == "std") {
      if (numbers.size() != 1 && numbers.size() != 3) refuse("preprocess: {} takes one number, or three", key);
      (key == "mean" ? steps.mean : steps.std) = numbers;
    } else {
      (key == "resize" ? steps.resize : key == "crop" ? steps.crop : steps.letterbox) = preprocess_size(key, numbers);
    }
  }
  if (std::count(steps.std.begin(), steps.std.end(), 0.0) != 0) refuse("preprocess: std cannot be zero");
  // A scale of 1 that was asked for must differ from none at all, which a float input refuses.
  if (names_scale && steps.scale == 1 && steps.mean.empty() && steps.std.empty()) steps.std = {1};
  return steps;
}

}  // namespace

Preprocess preprocess_in_any_order(std::string_view text) { return steps_of(preprocess_words(text)); }

Preprocess Preprocess::parse(std::string_view text) {
  const PreprocessWords written = preprocess_words(text);
  Preprocess steps = steps_of(written);
  check_step_order(written);
  return steps;
}

std::string Preprocess::to_json() const {
  auto object = nlohmann::ordered_json::object();
  const auto add = [&](const char* key, const auto& values) {
    if (!values.empty()) object[key] = values;
  };
  add("resize", resize);
  add("crop", crop);
  add("letterbox", letterbox);
  const bool keeps_pixels = scale == 1 && mean.empty() && std.size() == 1 && std[0] == 1;
  if (scale != 1 || keeps_pixels) object["scale"] = scale;
  add("mean", mean);
  if (!keeps_pixels) add("std", std);
  if (channel_order == "bgr") object["channel_order"] = channel_order;
  return object.dump();
}

}  // namespace kiln
