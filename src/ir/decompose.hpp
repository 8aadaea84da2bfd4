#pragma once

#include "ir/builder.hpp"

namespace kiln {

/// As `decompose`, but for tensor cores: the operands of both products stay in 16 bits, and the Softmax stays whole.
Value decompose_half_attention(Builder& b, const op::Attention& attention, const std::vector<Value>& operands);

}  // namespace kiln
