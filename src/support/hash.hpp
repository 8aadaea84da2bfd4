#pragma once

#include <cstdint>
#include <string_view>

namespace kiln {

/// XXH3, which is the same on every machine and in every release.
std::uint64_t checksum(std::string_view bytes, std::uint64_t seed = 0);

constexpr std::uint64_t mix_hash(std::uint64_t hash, std::uint64_t more) {
  hash = (hash ^ more) * 0x9e3779b97f4a7c15ULL;
  return hash ^ (hash >> 29);
}

}  // namespace kiln
