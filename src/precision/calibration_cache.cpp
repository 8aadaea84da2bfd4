#include "precision/calibration_cache.hpp"

#include <bit>
#include <charconv>
#include <cstdint>

#include "support/files.hpp"
#include "support/format.hpp"
#include "support/text.hpp"

namespace kiln {
namespace {

/// The checksums are the name of an entry, since TensorRT passes over an entry that names none of its tensors.
constexpr std::string_view kWeightsEntry = "tensorkiln.weights.";
constexpr std::string_view kCacheHeader = "TRT-";

std::set<std::uint32_t> parse_checksums(std::string_view digits) {
  std::set<std::uint32_t> checksums;
  for (; digits.size() >= 8; digits.remove_prefix(8)) {
    std::uint32_t checksum = 0;
    std::from_chars(digits.data(), digits.data() + 8, checksum, 16);
    checksums.insert(checksum);
  }
  return checksums;
}

}  // namespace

CalibrationCache parse_calibration_cache(std::string_view text) {
  CalibrationCache cache;
  bool has_header = false;
  int number = 0;
  for (const std::string_view whole : lines_of(text)) {
    ++number;
    const std::string_view line = trimmed(whole);
    if (line.empty()) continue;
    if (!has_header) {
      if (!(has_header = line.starts_with(kCacheHeader))) break;
      continue;
    }
    const std::size_t colon = line.rfind(':');
    const std::string_view digits = trimmed(line.substr(colon + 1));
    std::uint32_t bits = 0;
    const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), bits, 16);
    // TensorRT leaves out leading zeros, so only the missing end of the line shows that digits are lost.
    const bool is_cut_short = end == text.data() + text.size() && digits.size() < 8 && bits != 0;
    if (is_cut_short || colon == std::string_view::npos || error != std::errc{} ||
        end != digits.data() + digits.size()) {
      refuse("line {} is not a name, a colon and 8 hexadecimal digits: '{}'", number, printable(line.substr(0, 80)));
    }
    const std::string_view name = line.substr(0, colon);
    if (name.starts_with(kWeightsEntry)) {
      cache.weights.merge(parse_checksums(name.substr(kWeightsEntry.size())));
    } else {
      cache.ranges[std::string(name)] = 127.0 * std::bit_cast<float>(bits);
    }
  }
  if (!has_header) {
    refuse(
        "it does not start with a line such as TRT-8600-EntropyCalibration2, so it is not in TensorRT's format, or not "
        "UTF-8. "
        "ONNX Runtime's table of ranges, which has no such line, is not read");
  }
  return cache;
}

std::string format_calibration_cache(const CalibrationCache& cache, std::string_view method) {
  std::string text = format("TRT-8600-{}\n", method == "minmax" ? "MinMaxCalibration" : "EntropyCalibration2");
  if (!cache.weights.empty()) {
    text += kWeightsEntry;
    for (const std::uint32_t checksum : cache.weights) text += format("{:08x}", checksum);
    text += format(": {:08x}\n", std::bit_cast<std::uint32_t>(1.0F));
  }
  for (const auto& [name, range] : cache.ranges) {
    if (name.find_first_of("\r\n") != std::string::npos) continue;
    text += format("{}: {:08x}\n", name, std::bit_cast<std::uint32_t>(static_cast<float>(range / 127)));
  }
  return text;
}

void require_replaceable_cache(const std::string& path) {
  if (!is_file(path)) return;
  constexpr std::size_t kHeadBytes = 256;
  const std::string head = InputFile(path).head(kHeadBytes);
  const std::string_view start = trimmed(without_byte_order_mark(head));
  if (start.starts_with(kCacheHeader) || (head.size() < kHeadBytes && kCacheHeader.starts_with(start))) return;
  refuse("calibration_cache: '{}' holds something other than a cache, which would be lost. Name another file",
         printable(path));
}

}  // namespace kiln
