#include "backends/cuda/jit/disk_cache.hpp"

#include <gtest/gtest.h>
#include <unistd.h>

#include <chrono>
#include <filesystem>
#include <fstream>
#include <thread>
#include <vector>

#include "support/files.hpp"

namespace kiln::cuda {
namespace {

class GpuDiskCache : public testing::Test {
 protected:
  static std::string key_of(char digit) { return std::string(32, digit) + ".cubin"; }
  std::string path_of(const std::string& name) const { return root_ + "/cuda/" + name; }
  void TearDown() override { std::filesystem::remove_all(root_); }

  const std::string root_ = testing::TempDir() + "gpu_disk_cache_" + std::to_string(getpid());
  DiskCache cache_{Config{.timing_cache = root_}};
};

TEST_F(GpuDiskCache, ADamagedEntryIsMissing) {
  const std::string key = key_of('a');
  cache_.write(key, "code");
  const std::string whole(Bytes::read(path_of(key)).text());
  for (std::size_t at = 0; at < whole.size(); ++at) {
    std::string flipped = whole;
    flipped[at] ^= 1;
    for (const std::string& damaged : {flipped, whole.substr(0, at)}) {
      std::ofstream(path_of(key)) << damaged;
      EXPECT_FALSE(cache_.read(key));
    }
  }
  cache_.write(key, "code");
  EXPECT_EQ(cache_.read(key), "code");
}

TEST_F(GpuDiskCache, AnEntryThatCannotBeWrittenIsOneWarning) {
  create_folders(path_of(key_of('a')));
  cache_.write(key_of('a'), "code");
  EXPECT_FALSE(cache_.read(key_of('a')));
  int warnings = 0;
  const Reporter reporter{[&](LogLevel, std::string_view) { ++warnings; }};
  cache_.finish(reporter);
  cache_.finish(reporter);
  EXPECT_EQ(warnings, 1);
}

TEST_F(GpuDiskCache, ReadersSeeOnlyWholeEntries) {
  cache_.write(key_of('a'), std::string(9000, 'w'));
  std::vector<std::jthread> threads;
  for (const char letter : {'x', 'y', 'z'}) {
    threads.emplace_back([&, letter] {
      DiskCache own(Config{.timing_cache = root_});
      for (int turn = 0; turn < 10; ++turn) {
        own.write(key_of('a'), std::string(9000, letter));
        const std::string seen = own.read(key_of('a')).value_or("?");
        EXPECT_EQ(seen, std::string(9000, seen[0]));
      }
    });
  }
}

TEST_F(GpuDiskCache, BeyondItsLimitTheLeastUsedEntriesGo) {
  namespace fs = std::filesystem;
  auto time = fs::file_time_type::clock::now() - std::chrono::hours(9);
  for (const std::string& name : {std::string("notes.txt"), key_of('0'), key_of('1'), key_of('2'), key_of('3')}) {
    cache_.write(name, "code");
    if (name != key_of('0')) fs::resize_file(path_of(name), 200 << 20);  // A hole, which takes no room.
    fs::last_write_time(path_of(name), time += std::chrono::hours(1));
  }
  EXPECT_TRUE(cache_.read(key_of('0')));
  cache_.finish({});
  EXPECT_FALSE(is_file(path_of(key_of('1'))));
  for (const std::string& name : {std::string("notes.txt"), key_of('0'), key_of('2'), key_of('3')}) {
    EXPECT_TRUE(is_file(path_of(name))) << name;
  }
}

}  // namespace
}  // namespace kiln::cuda
