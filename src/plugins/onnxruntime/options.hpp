#pragma once

#include <optional>
#include <string>

#include "kiln/config.hpp"
#include "plugins/onnxruntime/api.hpp"

namespace kiln::ort {

/// What a session asks of the provider.
struct Options {
  Config config;  ///< From the provider options. Its `log` is the session's.
  bool host_knows_ranks = false;
  Ort::SessionOptions session{nullptr};  ///< A copy.

  /// Whether the session writes an EPContext model, and if so, where, and whether engines go inside it.
  bool writes_context = false, embeds_engines = true;
  std::string context_path;
};

/// `gpu` is the GPU on which ONNX Runtime will keep the provider's tensors, if not on the host.
Options read_options(const OrtSessionOptions* session, const OrtLogger* logger, std::optional<int> gpu);

/// Whether `AddInitializer` gave the session a value of this name. A provider is shown only the model's own.
bool replaces_initializer(const Options& options, const std::string& name);

}  // namespace kiln::ort
