#pragma once

#include <memory>
#include <string>

#include "backends/backend.hpp"

namespace kiln {

/// Who runs a node: the engine's device, or the fallback, which is always on the host.
enum class Place { kDevice, kFallback };

/// "cpu", "reference" or "cuda:N" for what the user wrote. Refuses anything but those, "cuda" and "auto".
std::string resolve_device(const std::string& name, const Reporter& reporter);
/// Fails if a GPU that is named cannot be used, so that a build says so before its long steps.
void check_device_works(const std::string& name);

class Devices {
 public:
  Devices(const std::string& device, BackendOptions options);

  Backend& operator[](Place place) const { return place == Place::kDevice ? *device_ : *fallback_; }
  /// Makes the fallback, which most engines never need.
  void add_fallback();
  bool has_fallback() const { return fallback_ != nullptr; }
  const BackendOptions& options() const { return options_; }

 private:
  BackendOptions options_;
  std::unique_ptr<Backend> device_, fallback_;
};

}  // namespace kiln
