// The stages of a build, in order, after read_model.cpp has made a graph:
//
//   simplify        passes/passes.cpp          cleans the graph, and recognises norms and attention
//   precision       precision/precision.cpp    chooses each tensor's type, and quantises
//   fuse            passes/passes.cpp          epilogues and element-wise chains, for every device
//   skip padding    skip_padding.cpp           under `padding_mask`
//   save and load   engine_file/               so that a built engine cannot differ from a loaded one
//   prepare         plan/compiled.cpp          the device's own forms of ops, caches and sampling
//   partition       plan/partition.cpp         segments, cut where data decides a size or the device changes
//   regions, lower  plan/plan.cpp              the device's fusion passes, and steps for each region
//   place buffers   plan/aliasing.cpp          a Concat's parts go inside its result
//   tune            Backend::finish            compiles and times kernels, and packs weights
//
// A load runs those from `prepare` on, and times nothing.
#include "compile/pipeline.hpp"

#include <algorithm>

#include "compile/optimize_model.hpp"
#include "compile/skip_padding.hpp"
#include "engine_file/engine_file.hpp"
#include "plan/describe.hpp"
#include "plan/dump.hpp"
#include "plan/partition.hpp"
#include "support/format.hpp"

namespace kiln {
namespace {

void report_segments(const Compiled& compiled) {
  const std::vector<PlanSegment>& segments = compiled.plan->segments;
  const Reporter reporter = reporter_of(compiled.model.config);
  const bool uses_framework = std::ranges::any_of(segments, &PlanSegment::in_framework);
  if (compiled.devices->has_fallback() || uses_framework) {
    reporter.warn(format("part of the model runs on the fallback:\n{}", segment_table(compiled)));
  } else if (segments.size() > (compiled.state.step_symbols.empty() ? 1 : 2)) {
    reporter.info(format("the model runs in {} segments:\n{}", segments.size(), segment_table(compiled)));
  }
}

}  // namespace

Build compile(Model model) {
  check_device_works(model.config.device);
  check_exclusions(*model.graph, model.config, reporter_of(model.config));
  find_state(model);  // Refuses a wrong setting before the long steps.
  check_padding_mask(model);
  std::unique_ptr<LiveCalibration> live;
  if (is_live(model.config)) {
    live = std::make_unique<LiveCalibration>(model);
    model.graph = live->fp32_graph();
  } else {
    model = optimize_model(std::move(model));
  }
  const std::string dump_folder = model.config.dump_ir;
  model = self_contained(model);
  auto compiled = std::make_shared<const Compiled>(std::move(model));
  if (!dump_folder.empty()) dump_plan(*compiled->plan, compiled->model.config, dump_folder);
  report_segments(*compiled);
  return {std::move(compiled), std::move(live)};
}

}  // namespace kiln
