#pragma once

#include "readers/reader.hpp"

namespace kiln {

Reader onnx_reader();

}  // namespace kiln
