// Concatenation in place: a part is made, and read, inside the buffer of the Concat's result.
#pragma once

#include "backends/cpu/kernel.hpp"

namespace kiln::cpu {

/// The copies that make a Concat's result. If an earlier Concat joins all its parts but the last, that is one part.
std::vector<ElementwiseWork> concat_copies(const Node& node, const Lowering& lowering);

/// Drops each copy of a whole buffer into a Concat, where every step that uses the buffer can use that window instead.
void join_parts(std::vector<Step>& steps, const std::function<bool(Value)>& is_read_elsewhere);

}  // namespace kiln::cpu
