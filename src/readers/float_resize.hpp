// Resizes that find their pixels as TensorFlow and Paddle do: by a float32 ratio, which a Resize would compute exactly.
#pragma once

#include "ir/compose.hpp"

namespace kiln {

/// `how` gives sizes and no scales, and is of the nearest neighbour.
Value resize_nearest_by_ratio(Builder& b, Value x, const op::Resize& how);
/// The same for a cubic one, whose positions are rounded to 1/1024 of a pixel, as in TensorFlow's table of weights.
Value resize_cubic_by_table(Builder& b, Value x, const op::Resize& how);

}  // namespace kiln
