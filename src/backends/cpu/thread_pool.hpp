#pragma once

#include <atomic>
#include <cstdint>

namespace kiln::cpu {

/// Helper threads for the calling one. They start on first use, spin from one layer to the next, and sleep when idle.
/// Any number of threads may call `run` at once: one gets the helpers, and the others work alone until they are free.
class ThreadPool {
 public:
  explicit ThreadPool(int threads) : threads_(threads) {}
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool();

  int threads() const { return threads_; }

  /// Calls `work(task, thread)` for each task, with denormals flushed. `work` must not throw. `thread` is below
  /// `threads()` and differs between calls that overlap. Each thread starts on its own share of neighbouring tasks,
  /// which keeps a part of a tensor in one core's cache from layer to layer, and then helps the others.
  template <class Work>
  void run(std::int64_t tasks, const Work& work) {
    dispatch(tasks, &work, [](const void* erased, std::int64_t task, int thread) {
      (*static_cast<const Work*>(erased))(task, thread);
    });
  }

  /// In a forked child, where the helpers do not exist, has the next `run` start new ones.
  void recover_from_fork();

 private:
  using Invoke = void (*)(const void* work, std::int64_t task, int thread);
  class Crew;

  void dispatch(std::int64_t tasks, const void* work, Invoke invoke);

  int threads_;
  std::atomic<Crew*> crew_ = nullptr;
};

}  // namespace kiln::cpu
