// Gives the passes and the precision decisions what they need from the runtime.
#pragma once

#include "engine_file/model.hpp"
#include "precision/precision.hpp"

namespace kiln {

/// Writes `dump_ir` too.
PassContext pass_context_for(const Model& model);
PrecisionHost precision_host_for(const Model& model);

/// Those of `decided`, a graph for `model`.
std::vector<FaintLimit> faint_limits_of(const Graph& decided, const Model& model);

/// Runs the passes and decides every precision.
Model optimize_model(Model model);
/// A model as it was read, with `decided` in the place of its graph, and any padding skipped.
Model decided_model(Model model, DecidedGraph decided);

}  // namespace kiln
