// Winograd's inner product (1968): x0 w0 + x1 w1 = (x0 + w1)(x1 + w0) - x0 x1 - w0 w1. The last two terms are summed
// once for each row and column, so two multiplications become one, and two additions. That pays on processors whose
// adders are units of their own, which a plain product leaves idle.
//
// Adding activations to weights loses the smaller one's digits unless they are of one size. So powers of two first
// balance each word and each column of the weights, and then each row of the input as it is read.
//
// Rounding errors still scale with a whole row, and would drown a column that ignores the row's largest words. So a row
// is paired only if it has over twice as many sizeable words as any column has tiny weights.
#pragma once

#include "backends/cpu/product.hpp"

namespace kiln::cpu {

/// Whether it takes this product on this processor, and is quicker for this many rows.
bool suits_pairing(const Product& product, const Device& device, Index rows);

/// Balances one matrix that `layout` has packed. Returns false, with the matrix spoilt, for weights so sparse that few
/// rows could be paired.
bool balance_weights(Device& device, const PanelLayout& layout, std::byte* matrix);

}  // namespace kiln::cpu
