#pragma once

#include "kiln/tensor.hpp"

namespace kiln {

/// The relative L2 error of a layer's result, which may be quantised. Unless `same_order`, it may hold the elements of
/// `expected` in another order.
double tensor_error(const Tensor& expected, const Tensor& actual, bool same_order, bool is_scaled);

}  // namespace kiln
