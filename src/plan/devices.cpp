#include "plan/devices.hpp"

#include <optional>

#include "backends/cpu/cpu.hpp"
#include "backends/cuda/cuda.hpp"
#include "backends/reference/reference.hpp"
#include "config/device_name.hpp"
#include "support/format.hpp"

namespace kiln {
namespace {

std::optional<int> cuda_ordinal(std::string_view name) {
  return name == "cuda" ? cuda::current_device() : numbered_gpu(name);
}

std::unique_ptr<Backend> backend_named(const std::string& name, const BackendOptions& options) {
  if (name == "cpu") return cpu::make_backend(options);
  if (name == "reference") return reference::make_backend(options.config);
  return with_context([&] { return format("cannot use the device {}", name); },
                      [&] { return cuda::make_backend(cuda_ordinal(name).value_or(-1), options); });
}

}  // namespace

void check_device_works(const std::string& name) {
  const std::optional<int> ordinal = cuda_ordinal(name);
  const std::string problem = ordinal ? cuda::probe(*ordinal).run_problem : "";
  if (!problem.empty()) fail("cannot use the device cuda:{}: {}", ordinal.value_or(0), problem);
}

std::string resolve_device(const std::string& name, const Reporter& reporter) {
  check_device_name(name);
  if (const auto ordinal = cuda_ordinal(name)) return format("cuda:{}", *ordinal);
  if (!name.empty() && name != "auto") return name;
  const int current = cuda::current_device();
  const cuda::Availability found = cuda::probe(current);
  const std::string& problem = found.run_problem.empty() ? found.compile_problem : found.run_problem;
  if (problem.empty()) return format("cuda:{}", current);
  if (found.gpu_present) reporter.warn(format("there is a GPU, but the CPU is used instead: {}", problem));
  return "cpu";
}

Devices::Devices(const std::string& device, BackendOptions options)
    : options_(std::move(options)), device_(backend_named(device, options_)) {}

void Devices::add_fallback() {
  if (!fallback_) fallback_ = backend_named(device_->name() == "cpu" ? "reference" : "cpu", options_);
}

}  // namespace kiln
