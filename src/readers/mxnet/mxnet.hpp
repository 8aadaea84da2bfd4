#pragma once

#include "readers/reader.hpp"

namespace kiln {

/// A symbol file with its parameters, named by either file, their prefix or their folder.
Reader mxnet_reader();

}  // namespace kiln
