// The text forms of Preprocess. Its JSON is one flat object, so both forms are a stream of keys, each with its values.
#include <algorithm>
#include <charconv>
#include <cmath>
#include <map>

#include "kiln/data.hpp"
#include "support/format.hpp"

namespace kiln {
namespace {

using PreprocessWords = std::map<std::string, std::vector<std::string>>;

constexpr double kMaxImageSide = 1 << 16;

PreprocessWords preprocess_words(std::string_view text) {
  constexpr std::string_view kSeparators = " \t\r\n{}[]()\"',;:=";
  PreprocessWords words;
  std::vector<std::string>* values = nullptr;
  for (std::size_t at = 0; (at = text.find_first_not_of(kSeparators, at)) != std::string_view::npos;) {
    const std::size_t end = std::min(text.find_first_of(kSeparators, at), text.size());
    const std::string word = lowercase(text.substr(at, end - at));
    const std::size_t next = text.find_first_not_of(" \t\"'", end);
    if (next != std::string_view::npos && (text[next] == '=' || text[next] == ':')) {
      if (words.contains(word)) refuse("preprocess names '{}' twice", printable(word));
      values = &words[word];
    } else if (values == nullptr) {
      refuse("preprocess is written like resize=256,crop=224,scale=1/255, not '{}'", printable(text));
    } else {
      values->push_back(word);
    }
    at = end;
  }
  return words;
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

}  // namespace

Preprocess Preprocess::parse(std::string_view text) {
  const std::vector<std::string> keys = {"resize", "crop", "letterbox", "scale", "mean", "std", "channel_order"};
  Preprocess steps;
  for (const auto& [key, words] : preprocess_words(text)) {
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
    } else if (key == "mean" || key == "std") {
      if (numbers.size() != 1 && numbers.size() != 3) refuse("preprocess: {} takes one number, or three", key);
      (key == "mean" ? steps.mean : steps.std) = numbers;
    } else {
      (key == "resize" ? steps.resize : key == "crop" ? steps.crop : steps.letterbox) = preprocess_size(key, numbers);
    }
  }
  if (std::count(steps.std.begin(), steps.std.end(), 0.0) != 0) refuse("preprocess: std cannot be zero");
  return steps;
}

std::string Preprocess::to_json() const {
  std::vector<std::string> fields;
  const auto add = [&](std::string_view key, const auto& values) {
    std::vector<std::string> items;
    for (const auto value : values) items.push_back(format("{}", value));
    if (!items.empty()) fields.push_back(format("\"{}\": [{}]", key, join(items)));
  };
  add("resize", resize);
  add("crop", crop);
  add("letterbox", letterbox);
  if (scale != 1) fields.push_back(format("\"scale\": {}", scale));
  add("mean", mean);
  add("std", std);
  if (channel_order == "bgr") fields.emplace_back("\"channel_order\": \"bgr\"");
  return format("{{{}}}", join(fields));
}

}  // namespace kiln
