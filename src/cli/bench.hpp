// The reports of `kiln bench`, which `kiln trtexec` prints too.
#pragma once

#include <cstdint>
#include <vector>

#include "cli/timing.hpp"

namespace kiln::cli {

inline constexpr std::int64_t kMaxStreams = 256;

/// On a GPU it also measures the time with transfers.
Result bench_report(const Engine& engine, const Feeds& feeds, TimingPlan plan, const Timings& timings);
void add_profile(const std::vector<Layer>& layers, const std::vector<double>& times, Result& result);

}  // namespace kiln::cli
