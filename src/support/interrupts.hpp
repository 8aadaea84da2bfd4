#pragma once

#include <chrono>
#include <functional>

namespace kiln {

/// Calls `check` ten times a second, so that short work never pays for it. `check` may be empty, and may throw.
class InterruptPoll {
 public:
  explicit InterruptPoll(const std::function<void()>& check) : check_(check) {}

  void poll() {
    if (!check_ || Clock::now() < due_) return;
    check_();
    due_ = Clock::now() + kInterval;
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::milliseconds kInterval{100};

  const std::function<void()>& check_;
  Clock::time_point due_ = Clock::now() + kInterval;
};

}  // namespace kiln
