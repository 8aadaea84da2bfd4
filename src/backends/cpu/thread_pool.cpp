#include "backends/cpu/thread_pool.hpp"

#include <sched.h>

#include <algorithm>
#include <chrono>
#include <exception>
#include <memory>
#include <system_error>
#include <thread>
#include <vector>

#include "backends/cpu/denormals.hpp"
#include "backends/cpu/machine.hpp"
#include "support/fork.hpp"
#include "support/format.hpp"

namespace kiln::cpu {
namespace {

/// Long enough to bridge a single-threaded layer or a caller's loop, and too short to show as load when idle.
constexpr std::chrono::microseconds kSpinTime{500};
constexpr int kSpinsBetweenChecks = 128;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");  // Most cores run `yield` as no instruction at all.
#endif
}

/// On a busy machine the system may wake a helper on its caller's core, where the two only take turns, and the helper
/// is never awake for long enough to be moved. This moves it, and leaves its affinity as it was.
void leave_core(int core, int threads) {
  cpu_set_t allowed;
  if (core < 0 || sched_getcpu() != core || sched_getaffinity(0, sizeof allowed, &allowed) != 0) return;
  if (CPU_COUNT(&allowed) < threads) return;
  cpu_set_t others = allowed;
  CPU_CLR(core, &others);
  if (sched_setaffinity(0, sizeof others, &others) == 0) sched_setaffinity(0, sizeof allowed, &allowed);
}

}  // namespace

class ThreadPool::Crew {
 public:
  explicit Crew(int threads) : shares_(static_cast<std::size_t>(threads)) {
    try {
      for (int thread = 1; thread < threads; ++thread) helpers_.emplace_back([this, thread] { serve(thread); });
    } catch (const std::system_error& error) {
      stop();
      fail("cannot start {} threads ({}); lower the `threads` setting", threads, error.what());
    }
  }
  ~Crew() { stop(); }

  /// The process's crews, which are never freed. A list without a lock, since any thread may fork.
  static inline std::atomic<Crew*> newest = nullptr;
  Crew* older = nullptr;

  /// In a forked child, the parent's helpers do not exist.
  bool serves(int threads) const { return std::ssize(shares_) == threads && depth_ == fork_depth(); }

  /// False if another caller has the helpers.
  bool try_run(std::int64_t first, std::int64_t end, const void* work, Invoke invoke) {
    if (taken_.load(std::memory_order_relaxed) || taken_.exchange(true, std::memory_order_acquire)) return false;
    work_ = work;
    invoke_ = invoke;
    flushes_ = DenormalMode::is_flushing();
    callers_core_.store(sched_getcpu(), std::memory_order_relaxed);
    const auto threads = static_cast<std::int64_t>(shares_.size());
    for (std::int64_t i = 0; i < threads; ++i) {
      shares_[i].next.store(first + ((end - first) * i + threads - 1) / threads, std::memory_order_relaxed);
      shares_[i].end = first + ((end - first) * (i + 1) + threads - 1) / threads;
    }
    state_.fetch_add(kJob + kOpen);
    wake();
    drain(0);
    // Only helpers that joined are waited for, so one that is asleep or descheduled holds nothing up.
    state_.fetch_sub(kOpen);
    for (int spins = 0; (state_.load(std::memory_order_acquire) & kJoined) != 0; ++spins) {
      spins < 16 * kSpinsBetweenChecks ? relax() : std::this_thread::yield();
    }
    taken_.store(false, std::memory_order_release);
    return true;
  }

 private:
  // The state is a job's number, whether helpers may still join it, and how many are at work on it.
  static constexpr std::uint64_t kOpen = std::uint64_t{1} << 20, kJoined = kOpen - 1, kJob = 2 * kOpen;

  struct alignas(64) Share {
    std::atomic<std::int64_t> next = 0;
    std::int64_t end = 0;
  };

  void drain(int thread) {
    for (std::size_t i = 0; i < shares_.size(); ++i) {
      Share& share = shares_[(static_cast<std::size_t>(thread) + i) % shares_.size()];
      while (share.next.load(std::memory_order_relaxed) < share.end) {
        const std::int64_t task = share.next.fetch_add(1, std::memory_order_relaxed);
        if (task < share.end) invoke_(work_, task, thread);
      }
    }
  }

  void serve(int thread) {
    for (std::uint64_t job = 0;;) {
      std::uint64_t state = await_job_after(job);
      if (stopping_) return;
      leave_core(callers_core_.load(std::memory_order_relaxed), static_cast<int>(shares_.size()));
      job = state / kJob;
      if ((state & kOpen) == 0) continue;
      // Unlike a compare-and-swap, this never has to be retried, however many helpers arrive together.
      state = state_.fetch_add(1);
      job = state / kJob;
      if ((state & kOpen) != 0) {
        const DenormalMode mode(flushes_);
        drain(thread);
      }
      state_.fetch_sub(1, std::memory_order_release);
    }
  }

  std::uint64_t await_job_after(std::uint64_t job) {
    std::chrono::steady_clock::time_point deadline;
    for (bool first = true;; first = false) {
      for (int spins = 0; spins < kSpinsBetweenChecks; ++spins) {
        const std::uint64_t state = state_.load(std::memory_order_acquire);
        if (state / kJob != job || stopping_) return state;
        relax();
      }
      const auto now = std::chrono::steady_clock::now();
      if (first) deadline = now + kSpinTime;
      if (now < deadline) continue;
      const int alarm = alarm_;
      has_sleepers_ = true;
      if (state_ / kJob == job && !stopping_) alarm_.wait(alarm);
    }
  }

  void wake() {
    if (!has_sleepers_ || !has_sleepers_.exchange(false)) return;
    ++alarm_;
    alarm_.notify_all();
  }

  void stop() {
    stopping_ = true;
    wake();
    for (std::thread& helper : helpers_) helper.join();
  }

  alignas(64) std::atomic<std::uint64_t> state_ = 0;
  const void* work_ = nullptr;
  Invoke invoke_ = nullptr;
  bool flushes_ = false;
  std::atomic<int> callers_core_ = -1;
  alignas(64) std::atomic<bool> taken_ = false;
  alignas(64) std::atomic<bool> has_sleepers_ = false, stopping_ = false;
  std::atomic<int> alarm_ = 0;
  const unsigned depth_ = fork_depth();
  std::vector<Share> shares_;
  std::vector<std::thread> helpers_;
};

ThreadPool::ThreadPool(int threads)
    : threads_(threads), most_crews_(threads > 1 ? std::max(1, usable_cores() / threads) : 0) {}

bool ThreadPool::try_with_helpers(std::int64_t first, std::int64_t end, const void* work, Invoke invoke) {
  const unsigned held = fork_depth() + 1;
  if (holder_.load(std::memory_order_relaxed) == held || holder_.exchange(held, std::memory_order_acquire) == held) {
    return false;
  }
  const auto release = [](std::atomic<unsigned>* holder) { holder->store(0, std::memory_order_release); };
  const std::unique_ptr<std::atomic<unsigned>, decltype(release)> turn(&holder_);
  // The same helpers as for the last layer have its results in their caches.
  if (last_crew_ && last_crew_->serves(threads_) && last_crew_->try_run(first, end, work, invoke)) return true;
  Crew* newest = Crew::newest;
  int busy = 0;
  for (Crew* crew = newest; crew; crew = crew->older) {
    if (!crew->serves(threads_)) continue;
    last_crew_ = crew;
    if (crew->try_run(first, end, work, invoke)) return true;
    ++busy;
  }
  if (busy >= most_crews_) return false;
  auto fresh = std::make_unique<Crew>(threads_);
  fresh->older = newest;
  if (!Crew::newest.compare_exchange_strong(newest, fresh.get())) return false;
  last_crew_ = fresh.release();
  return last_crew_->try_run(first, end, work, invoke);
}

void ThreadPool::dispatch(std::int64_t tasks, const void* work, Invoke invoke) {
  struct Job {
    const void* work;
    Invoke invoke;
    mutable std::atomic_flag has_failed = {};
    mutable std::exception_ptr first_error = {};
  };
  const Job job{work, invoke};
  share_out(tasks, &job, [](const void* shared, std::int64_t task, int thread) {
    const Job& own = *static_cast<const Job*>(shared);
    try {
      own.invoke(own.work, task, thread);
    } catch (...) {
      if (!own.has_failed.test_and_set()) own.first_error = std::current_exception();
    }
  });
  if (job.first_error) std::rethrow_exception(job.first_error);
}

void ThreadPool::share_out(std::int64_t tasks, const void* work, Invoke invoke) {
  for (std::int64_t task = 0; task < tasks; ++task) {
    if (threads_ > 1 && task + 1 < tasks && try_with_helpers(task, tasks, work, invoke)) return;
    invoke(work, task, 0);
  }
}

}  // namespace kiln::cpu
