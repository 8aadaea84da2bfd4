#pragma once

#include "engine_file/model.hpp"
#include "readers/reader.hpp"

namespace kiln {

/// A model as its reader gives it, before any pass. Its constants may still lie in the source's files.
Model read_model(const ModelSource& source, const Config& config);

}  // namespace kiln
