#pragma once

#include "readers/reader.hpp"

namespace kiln {

/// Frozen GraphDefs, SavedModels and TensorFlow 1 checkpoints.
Reader tensorflow_reader();

}  // namespace kiln
