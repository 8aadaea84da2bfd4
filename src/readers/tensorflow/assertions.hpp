// Assert and CheckNumerics compute nothing for the outputs, but a run that breaks one must fail, as in TensorFlow.
// One that cannot be built, as when it is about strings, is left out with a warning: no answer depends on it.
#pragma once

#include <vector>

#include "readers/tensorflow/converter.hpp"

namespace kiln::tensorflow {

/// `output`, in a run that passes the assertions among `nodes`. The host does not wait for them.
Value after_assertions(Converter& converter, Builder& b, const std::vector<int>& nodes, Value output);

/// For a branch or a loop's body, any of whose results may go unused. The run stops to see each condition on data.
void require_assertions(Converter& converter, Builder& b, const std::vector<int>& nodes);

}  // namespace kiln::tensorflow
