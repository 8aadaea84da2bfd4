#include "backends/cuda/driver/driver.hpp"

#include <dlfcn.h>

#include "support/fork.hpp"
#include "support/format.hpp"

namespace kiln::cuda {
namespace {

// The first whose graphs keep dependent launches.
constexpr int kOldestDriver = 12030;
constexpr Status kNotInitialized = 3;
constexpr std::string_view kAfterFork =
    "CUDA cannot be used in a process that was forked after CUDA started; fork before the first use of the GPU, or "
    "start the process afresh (in Python, with the 'spawn' method)";

std::string status_text(const Driver& api, Status status) {
  const char* text = nullptr;
  api.error_text(status, &text);
  return format("{} (error {})", text ? text : "unknown", status);
}

Driver open_driver() {
  Driver api;
  api.opened_at = fork_depth();
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  if (!library) {
    api.problem = "the NVIDIA driver (libcuda.so.1) was not found; install it, or run a container with --gpus all";
    return api;
  }
  if (auto* version = reinterpret_cast<Status (*)(int*)>(dlsym(library, "cuDriverGetVersion"))) version(&api.version);
  bool complete = true;
#define KILN_FIND_CALL(name, symbol, ...)                                   \
  api.name = reinterpret_cast<decltype(api.name)>(dlsym(library, #symbol)); \
  complete = complete && api.name;
  KILN_FOR_EACH_DRIVER_CALL(KILN_FIND_CALL)
#undef KILN_FIND_CALL
  if (api.version < kOldestDriver || !complete) {
    api.problem = format("the NVIDIA driver supports CUDA {}.{}, and 12.3 is needed; install driver 545 or later",
                         api.version / 1000, api.version % 1000 / 10);
  } else if (const Status status = api.init(0)) {
    api.problem = format("the NVIDIA driver did not start: {}; see what nvidia-smi says", status_text(api, status));
    // Its answer where another library started it before a fork.
    if (status == kNotInitialized) api.problem += format(". {}", kAfterFork);
  }
  return api;
}

}  // namespace

const Driver& driver() {
  static const Driver api = open_driver();
  return api;
}

void check_not_forked() {
  if (driver().opened_at != fork_depth()) fail("{}", kAfterFork);
}

void check(Status status, std::string_view action) {
  if (status) fail("CUDA could not {}: {}", action, status_text(driver(), status));
}

}  // namespace kiln::cuda
