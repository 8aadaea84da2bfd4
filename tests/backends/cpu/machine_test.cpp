#include "backends/cpu/machine.hpp"

#include <gtest/gtest.h>
#include <sched.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <ctime>
#include <thread>

#include "backends/cpu/denormals.hpp"
#include "backends/cpu/thread_pool.hpp"
#include "kiln/error.hpp"
#include "support/files.hpp"

namespace kiln::cpu {
namespace {

/// Whether two tasks that wait for each other both end, which takes a helper.
bool has_helper(ThreadPool& pool) {
  std::atomic<int> arrived = 0, met = 0;
  pool.run(2, [&](std::int64_t, int) {
    ++arrived;
    for (int waited = 0; arrived < 2 && waited < 10000; ++waited) usleep(1000);
    met += arrived == 2 ? 1 : 0;
  });
  return met == 2;
}

TEST(CpuThreads, RunEachTaskOnceForManyCallersAtOnce) {
  ThreadPool pool(4);
  std::atomic<int> faults = 0;
  std::vector<std::jthread> callers;
  for (int caller = 0; caller < 3; ++caller) {
    callers.emplace_back([&] {
      for (int tasks = 0; tasks < 400; ++tasks) {
        std::vector<int> runs(static_cast<std::size_t>(tasks));
        std::atomic<int> inside[4] = {};
        pool.run(tasks, [&](std::int64_t task, int thread) {
          faults += inside[thread]++;
          ++runs[static_cast<std::size_t>(task)];
          --inside[thread];
        });
        for (const int count : runs) faults += count != 1 ? 1 : 0;
      }
    });
  }
  callers.clear();
  EXPECT_EQ(faults, 0);
}

TEST(CpuThreads, SleepWhenIdleAndWakeAgain) {
  ThreadPool pool(3);
  ASSERT_TRUE(has_helper(pool));
  usleep(50000);
  const std::clock_t before = std::clock();
  usleep(200000);
  EXPECT_LT(std::clock() - before, CLOCKS_PER_SEC / 50);
  EXPECT_TRUE(has_helper(pool));
}

TEST(CpuThreads, ComeBackInAForkedChild) {
  auto pool = std::make_unique<ThreadPool>(2);
  ASSERT_TRUE(has_helper(*pool));
  const pid_t child = fork();
  if (child == 0) {
    const bool works = has_helper(*pool);
    pool.reset();
    _exit(works ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  EXPECT_TRUE(has_helper(*pool));
}

TEST(CpuThreads, WorkInTheirCallersDenormalMode) {
  ThreadPool pool(2);
  const volatile float tiny = 1e-30F;
  for (const bool flushes : {true, false, true}) {
    std::vector<float> results(100000);
    {
      const DenormalMode mode(flushes);
      pool.run(std::ssize(results), [&](std::int64_t task, int) { results[task] = tiny * 1e-10F; });
    }
    EXPECT_EQ(std::ranges::count(results, 0.0F), flushes ? std::ssize(results) : 0);
    EXPECT_GT(tiny * 1e-10F, 0);
  }
}

TEST(CpuMachine, CountsOnlyTheCoresOfItsAffinity) {
  std::thread([] {
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    ASSERT_EQ(sched_setaffinity(0, sizeof one, &one), 0);
    EXPECT_EQ(usable_cores(), 1);
  }).join();
}

TEST(CpuMachine, TakesTheTightestQuotaOfEitherKindOfControlGroup) {
  const std::string root = ::testing::TempDir() + "kiln-cgroups-" + std::to_string(getpid());
  const auto write = [&](const std::string& folder, const std::string& name, const char* text) {
    create_folders(root + folder);
    write_file(root + folder + "/" + name, text);
  };
  write("/pod", "cpu.max", "250000 100000\n");
  write("/pod/job", "cpu.max", "max 100000\n");
  write("/cpu,cpuacct", "cpu.cfs_quota_us", "-1\n");
  write("/cpu,cpuacct", "cpu.cfs_period_us", "100000\n");
  write("/cpu,cpuacct/job", "cpu.cfs_quota_us", "50000\n");
  write("/cpu,cpuacct/job", "cpu.cfs_period_us", "100000\n");
  EXPECT_EQ(quota_cores(root, "0::/pod/job\n"), 3);
  EXPECT_EQ(quota_cores(root, "0::/\n"), std::nullopt);
  EXPECT_EQ(quota_cores(root, "5:cpuset:/pod\n4:cpu,cpuacct:/job\n"), 1);
  EXPECT_EQ(quota_cores(root, "4:cpu,cpuacct:/other\n"), std::nullopt);
}

TEST(CpuMachine, RefusesAnUnknownInstructionSet) {
  EXPECT_EXIT(
      {
        setenv("KILN_MAX_ISA", "sse9", 1);
        try {
          chosen_instruction_set();
        } catch (const ValueError& error) {
          std::fputs(error.what(), stderr);
          _exit(0);
        }
      },
      ::testing::ExitedWithCode(0), "KILN_MAX_ISA is 'sse9', but must be one of portable, ");
}

}  // namespace
}  // namespace kiln::cpu
