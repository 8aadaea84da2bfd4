// The engine file; docs/engine-format.md describes it.
#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "engine_file/manifest.hpp"

namespace kiln {

/// An engine laid out for writing. It refers to the model's own tensors.
class EngineImage {
 public:
  EngineImage(const Model& model, const SavedKernels& kernels);

  std::size_t size() const;
  void write(const std::function<void(std::string_view)>& sink) const;

 private:
  Manifest manifest_;
};

bool starts_as_engine(std::string_view bytes);
/// Verifies `file`, and reads only the checksum of `original`.
bool is_same_engine(std::string_view file, std::string_view original);
/// Verifies the whole file first. The constants stay in `file`.
EngineContents read_engine(const Bytes& file);

/// The same model as a load would give it, which depends on none of the source's files or the caller's arrays. It keeps
/// the settings, without their data.
Model self_contained(const Model& model);

}  // namespace kiln
