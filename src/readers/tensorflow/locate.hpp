#pragma once

#include <optional>
#include <string>

#include "readers/reader.hpp"

namespace kiln::tensorflow {

/// The files that make up one model.
struct ModelFiles {
  enum class Kind { kGraphDef, kSavedModel, kMetaGraph };

  Kind kind = Kind::kGraphDef;
  Bytes graph;
  std::string variables;  ///< A bundle's prefix; empty if there is none.
};

bool is_tensorflow_model(const ModelSource& source);
/// Finds the graph and its variables from a folder, a checkpoint's prefix or any one of its files.
ModelFiles locate(const ModelSource& source, const Reporter& reporter);

}  // namespace kiln::tensorflow
