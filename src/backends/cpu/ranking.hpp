#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>

namespace kiln::cpu {

/// The positions of the scores that pass a test, from the highest score down, and of equal ones from the lowest
/// position up. Suppression seldom looks far, so it sorts only as many as are asked for.
class Ranking {
 public:
  /// `keys` is room for `count` numbers. About `expected` positions will be asked for.
  template <class Test>
  Ranking(const float* scores, std::int64_t count, Test passes, std::int64_t expected, std::uint64_t* keys)
      : next_(keys), sorted_end_(keys), end_(keys), batch_(std::clamp<std::int64_t>(expected, 16, count + 16)) {
    constexpr std::int64_t kBlock = 32;
    const auto collect = [&](std::int64_t first, std::int64_t end) {
      for (std::int64_t i = first; i < end; ++i) {
        *end_ = key_of(scores[i], i);
        end_ += passes(scores[i]) ? 1 : 0;
      }
    };
    std::int64_t first = 0;
    for (; first + kBlock <= count; first += kBlock) {
      int passing = 0;
      for (std::int64_t i = 0; i < kBlock; ++i) passing += passes(scores[first + i]) ? 1 : 0;
      if (passing > 0) collect(first, first + kBlock);
    }
    collect(first, count);
  }

  bool empty() const { return next_ == end_; }
  std::int64_t pop() {
    if (next_ == sorted_end_) sort_more();
    return static_cast<std::uint32_t>(*next_++);
  }

 private:
  /// Ascends as the score descends. Adding 0 makes the two zeros one.
  static std::uint64_t key_of(float score, std::int64_t position) {
    const auto bits = std::bit_cast<std::int32_t>(score + 0.0F);
    const auto descending = static_cast<std::uint32_t>(bits < 0 ? bits : INT32_MAX - bits);
    return std::uint64_t{descending} << 32 | static_cast<std::uint32_t>(position);
  }

  /// A sample tells which key has about `batch_` others before it.
  void sort_more() {
    std::array<std::uint64_t, 256> sample;  // NOLINT(cppcoreguidelines-pro-type-member-init)
    const std::int64_t left = end_ - next_, spacing = left / std::ssize(sample);
    sorted_end_ = end_;
    if (spacing > 0 && 2 * batch_ < left) {
      for (std::int64_t i = 0; i < std::ssize(sample); ++i) sample[i] = next_[i * spacing];
      auto* last = sample.begin() + batch_ * std::ssize(sample) / left + 1;
      std::nth_element(sample.begin(), last, sample.end());
      sorted_end_ = std::partition(next_, end_, [limit = *last](std::uint64_t key) { return key <= limit; });
    }
    std::sort(next_, sorted_end_);
    batch_ *= 2;
  }

  std::uint64_t *next_, *sorted_end_, *end_;
  std::int64_t batch_;
};

}  // namespace kiln::cpu
