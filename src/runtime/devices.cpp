#include "runtime/devices.hpp"

#include <charconv>
#include <optional>

#include "backends/cpu/cpu.hpp"
#include "backends/cuda/cuda.hpp"
#include "backends/reference/reference.hpp"
#include "support/format.hpp"

namespace kiln {
namespace {

std::optional<int> cuda_ordinal(std::string_view name) {
  if (name == "cuda") return cuda::current_device();
  if (!name.starts_with("cuda:")) return std::nullopt;
  int ordinal = -1;
  const char* const end = name.data() + name.size();
  if (std::from_chars(name.data() + 5, end, ordinal).ptr != end || ordinal < 0) return std::nullopt;
  return ordinal;
}

std::unique_ptr<Backend> backend_named(const std::string& name, const BackendOptions& options) {
  if (name == "cpu") return cpu::make_backend(options);
  if (name == "reference") return reference::make_backend(options.config);
  return with_context([&] { return format("cannot use the device {}", name); },
                      [&] { return cuda::make_backend(cuda_ordinal(name).value_or(-1), options); });
}

}  // namespace

void check_device_name(const std::string& name) {
  if (name.empty() || name == "auto" || name == "cpu" || name == "reference") return;
  // Asking for the current device would start CUDA.
  if (name == "cuda" || cuda_ordinal(name)) return;
  refuse("'{}' is none of auto, cpu, cuda, cuda:N and reference", printable(name));
}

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
