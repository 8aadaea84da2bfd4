// A tensor list or TensorArray is held as one tensor, whose axis 0 is the list.
#pragma once

#include "kiln/tensor.hpp"

namespace kiln::tensorflow {

/// Until an element is stored its shape may be unknown. Such a list is an empty tensor of this type, which no
/// TensorFlow tensor has here.
inline constexpr DType kUnfilledList = DType::kUInt4;

}  // namespace kiln::tensorflow
