// A plan as text, for `dump_ir` and for tests.
#pragma once

#include <string>

#include "plan/plan.hpp"

namespace kiln {

/// The planned graph, with the regions and aliases that the passes up to `last` made. Those of subgraphs follow it.
std::string regions_text(const Plan& plan, DevicePass last);
/// One line a step, in running order, each followed by the source of its kernel if `with_sources`.
std::string steps_text(const Plan& plan, bool with_sources);
/// Writes a file for each device pass that ran, and then the steps and their kernels.
void dump_plan(const Plan& plan, const Config& config, const std::string& folder);

}  // namespace kiln
