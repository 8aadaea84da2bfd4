#pragma once

#include "readers/reader.hpp"

namespace kiln {

/// A PIR or legacy inference program with its parameters, named by either file, their prefix or their folder.
Reader paddle_reader();

}  // namespace kiln
