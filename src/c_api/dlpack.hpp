// DLPack's types as ours, and back.
#pragma once

#include "kiln/kiln.h"
#include "kiln/tensor.hpp"

namespace kiln::c_api {

/// Refuses a type that DLPack would pack two to a byte, as we do not.
DLDataType to_dlpack(DType dtype);
/// Refuses a tensor that is malformed, or of a type or device that no engine takes.
TensorView view_of(const DLTensor& tensor);

}  // namespace kiln::c_api
