#include "cli/console.hpp"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <mutex>

#include "support/format.hpp"

namespace kiln::cli {
namespace {

bool errors_go_to_terminal() {
  const char* kind = std::getenv("TERM");
  return ::isatty(STDERR_FILENO) == 1 && (kind == nullptr || std::string_view(kind) != "dumb");
}

class ProgressDisplay {
 public:
  void show(std::string_view step, double fraction) {
    using namespace std::chrono_literals;
    const std::lock_guard lock(mutex_);
    const auto now = std::chrono::steady_clock::now();
    const auto interval = terminal_ ? 100ms : step == step_ ? 10s : 500ms;
    if (now - start_ < 1s || now - shown_ < interval) return;  // A quick job shows no progress at all.
    shown_ = now;
    step_ = step;
    fraction = std::clamp(fraction, 0.0, 1.0);
    std::fputs((terminal_ ? bar(fraction) : format("{} ({:.0f}%)\n", printable(step), 100 * fraction)).c_str(), stderr);
  }

 private:
  std::string bar(double fraction) const {
    constexpr int kWidth = 24;
    winsize size{};
    const std::size_t columns = ::ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
    const std::string filled(static_cast<std::size_t>(fraction * kWidth), '#');
    const std::string line = format("[{:<{}}] {:3.0f}% {}", filled, kWidth, 100 * fraction, printable(step_));
    return format("\r{}\x1b[K", line.substr(0, columns - 1));
  }

  std::mutex mutex_;
  bool terminal_ = errors_go_to_terminal();
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now(), shown_;
  std::string step_;
};

}  // namespace

void erase_progress() {
  if (errors_go_to_terminal()) std::fputs("\r\x1b[K", stderr);
}

void report_to_console(Config& config, LogLevel least) {
  config.log = [least](LogLevel level, std::string_view message) {
    if (level < least) return;
    erase_progress();
    std::fputs(format("{}{}\n", level == LogLevel::kWarning ? "kiln: warning: " : "", message).c_str(), stderr);
  };
  if (least == LogLevel::kWarning) return;
  config.progress = [display = std::make_shared<ProgressDisplay>()](std::string_view step, double fraction) {
    display->show(step, fraction);
  };
}

}  // namespace kiln::cli
