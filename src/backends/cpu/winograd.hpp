// 3x3 convolution by Winograd's minimal filtering: tiles of 2x2 outputs take 2.25 times fewer multiplications, and
// tiles of 4x4 four times fewer, for weights that are 1.8 and 4 times as large. Bytes are multiplied as int16,
// which doubles their weights again.
#pragma once

#include "backends/cpu/product.hpp"

namespace kiln::cpu {

/// Whether it takes this float product at every shape.
bool suits_winograd(const Product& product, const Operand& output, Index lanes);
/// For a product of bytes with this output: the tile that is exact and clearly the quickest, or 0 for none.
int integer_winograd_tile(const Product& product, const Device& device, const Ints& out);

std::size_t winograd_weight_bytes(const Product& product, int tile);
void pack_winograd(Device& device, const Product& product, int tile, std::byte* packed);
Runner plan_winograd(Device& device, const Product& product, int tile, const std::byte* packed, const Arguments& shapes,
                     const Bindings& symbols);

}  // namespace kiln::cpu
