#pragma once

#include "cli/command.hpp"
#include "cli/timing.hpp"

namespace kiln::cli {

/// `kiln bench --generate`: the time to the first token, and tokens a second after that.
Result bench_generation(const Engine& engine, const Arguments& arguments, const TimingPlan& plan);

}  // namespace kiln::cli
