#include "plan/profiler_ranges.hpp"

#ifdef KILN_NVTX
#include <nvtx3/nvToolsExt.h>

#include <cstdlib>
#include <string>
#include <utility>

namespace kiln {
namespace {

class RangedLaunch final : public Launch {
 public:
  RangedLaunch(std::unique_ptr<Launch> launch, std::string name) : launch_(std::move(launch)), name_(std::move(name)) {}

  std::size_t workspace_bytes() const override { return launch_->workspace_bytes(); }
  void run(const Arguments& arguments, Queue& queue) override {
    nvtxRangePushA(name_.c_str());
    const struct Pop {
      ~Pop() { nvtxRangePop(); }
    } pop;
    launch_->run(arguments, queue);
  }

 private:
  std::unique_ptr<Launch> launch_;
  std::string name_;
};

}  // namespace

std::unique_ptr<Launch> with_profiler_range(std::unique_ptr<Launch> launch, const Step& step) {
  if (std::getenv("NVTX_INJECTION64_PATH") == nullptr) return launch;  // How a profiler attaches itself.
  const Node& main = *step.nodes[0];
  const bool is_named = !main.sources.empty() && !main.sources[0].name.empty();
  return std::make_unique<RangedLaunch>(std::move(launch),
                                        is_named ? main.sources[0].name : std::string(main.op.name()));
}

}  // namespace kiln
#else
std::unique_ptr<kiln::Launch> kiln::with_profiler_range(std::unique_ptr<Launch> launch, const Step& /*step*/) {
  return launch;
}
#endif
