// Assert and CheckNumerics compute nothing for the outputs, but a run that breaks one must fail, as in TensorFlow.
// One that cannot be built, or that a valid input might break, is left out with a warning: no answer depends on it.
#pragma once

#include <vector>

#include "readers/tensorflow/converter.hpp"

namespace kiln::tensorflow {

/// `result`, in a run that passes the assertions among `nodes`. The host does not wait for them.
Value after_assertions(Converter& converter, Builder& b, const std::vector<int>& nodes, Value result);

}  // namespace kiln::tensorflow
