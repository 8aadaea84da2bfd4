#include "precision/calibration_cache.hpp"

#include <bit>
#include <charconv>
#include <cstdint>

#include "support/format.hpp"

namespace kiln {
namespace {

std::string_view without_blanks(std::string_view text) {
  const std::size_t first = text.find_first_not_of(" \t\r");
  return first == std::string_view::npos ? "" : text.substr(first, text.find_last_not_of(" \t\r") + 1 - first);
}

}  // namespace

CachedRanges parse_calibration_cache(std::string_view text) {
  if (text.starts_with("\xEF\xBB\xBF")) text.remove_prefix(3);
  CachedRanges ranges;
  bool has_header = false;
  for (int number = 1; !text.empty(); ++number) {
    const std::size_t length = std::min(text.find('\n'), text.size());
    const std::string_view line = without_blanks(text.substr(0, length));
    text.remove_prefix(std::min(length + 1, text.size()));
    if (line.empty()) continue;
    if (!has_header) {
      if (!(has_header = line.starts_with("TRT-"))) break;
      continue;
    }
    const std::size_t colon = line.rfind(':');
    const std::string_view digits = without_blanks(line.substr(colon + 1));
    std::uint32_t bits = 0;
    const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), bits, 16);
    if (colon == std::string_view::npos || error != std::errc{} || end != digits.data() + digits.size()) {
      refuse("line {} is not a name, a colon and 8 hexadecimal digits: '{}'", number, printable(line.substr(0, 80)));
    }
    ranges[std::string(line.substr(0, colon))] = 127.0 * std::bit_cast<float>(bits);
  }
  if (!has_header) {
    refuse(
        "it does not start with a line such as TRT-8600-EntropyCalibration2, so it is not in TensorRT's format. "
        "ONNX Runtime's table of ranges, which has no such line, is not read");
  }
  return ranges;
}

std::string format_calibration_cache(const CachedRanges& ranges, std::string_view method) {
  std::string text = format("TRT-8600-{}\n", method == "minmax" ? "MinMaxCalibration" : "EntropyCalibration2");
  for (const auto& [name, range] : ranges) {
    if (name.find_first_of("\r\n") != std::string::npos) continue;
    text += format("{}: {:08x}\n", name, std::bit_cast<std::uint32_t>(static_cast<float>(range / 127)));
  }
  return text;
}

}  // namespace kiln
