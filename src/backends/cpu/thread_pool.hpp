#pragma once

#include <atomic>
#include <cstdint>

namespace kiln::cpu {

/// Helper threads for the calling one. They start on first use, spin from one layer to the next, and sleep when idle.
/// All pools of one size share them: a process starts more only for pools that run at once, and only while it has
/// cores to spare. Any number of threads may call `run` at once: one gets helpers, and the others work alone meanwhile.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;

  int threads() const { return threads_; }

  /// Calls `work(task, thread)` for each task, in the caller's DenormalMode, and throws what the first one threw.
  /// `thread` is below `threads()` and differs between calls that overlap. Each thread starts on its own share of
  /// neighbouring tasks, which keeps a part of a tensor in one core's cache from layer to layer, and then helps the
  /// others.
  template <class Work>
  void run(std::int64_t tasks, const Work& work) {
    dispatch(tasks, &work, [](const void* erased, std::int64_t task, int thread) {
      (*static_cast<const Work*>(erased))(task, thread);
    });
  }

 private:
  using Invoke = void (*)(const void* work, std::int64_t task, int thread);
  class Crew;

  void dispatch(std::int64_t tasks, const void* work, Invoke invoke);
  /// `invoke` must not throw.
  void share_out(std::int64_t tasks, const void* work, Invoke invoke);

  /// False if no helpers are free.
  bool try_with_helpers(std::int64_t first, std::int64_t end, const void* work, Invoke invoke);

  int threads_, most_crews_;
  /// One more than the `fork_depth` of the caller that has the helpers, so that a forked child finds them free.
  std::atomic<unsigned> holder_ = 0;
  Crew* last_crew_ = nullptr;
};

}  // namespace kiln::cpu
