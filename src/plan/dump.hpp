// A plan as text, for `dump_ir`.
#pragma once

#include <string>

#include "plan/plan.hpp"

namespace kiln {

/// Writes a file for each device pass that ran, and then the steps and their kernels.
void dump_plan(const Plan& plan, const Config& config, const std::string& folder);

}  // namespace kiln
