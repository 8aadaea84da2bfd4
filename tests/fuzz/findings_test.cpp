// Inputs that once crashed, hung or reached undefined behaviour. `make test-sanitize` sees the faults that are silent.
#include <gtest/gtest.h>

#include <filesystem>

#include "fuzz/targets.hpp"
#include "support/files.hpp"

namespace kiln::fuzz {
namespace {

TEST(FuzzFindings, EachGetsAnAnswerOrAnError) {
  int count = 0;
  for (const auto& file : std::filesystem::directory_iterator(KILN_FINDINGS)) {
    const std::string name = file.path().filename();
    const Bytes input = Bytes::read(file.path());
    EXPECT_NO_THROW(feed(find_target(name.substr(0, name.find('-'))), input.text())) << name;
    ++count;
  }
  EXPECT_GT(count, 0);
}

}  // namespace
}  // namespace kiln::fuzz
