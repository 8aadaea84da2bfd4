// The concat_aliasing pass: a part is made, and read, inside the buffer of the Concat's result.
#pragma once

#include <functional>
#include <vector>

#include "backends/backend.hpp"

namespace kiln {

/// A value that has no buffer of its own.
struct Alias {
  Value value;
  Operand place;
};

struct AliasingContext {
  Backend& backend;
  const Lowering& lowering;
  const Reporter& reporter;
  /// Whether anything outside the segment reads a value.
  std::function<bool(Value)> is_read_elsewhere;
};

/// Drops each copy of a whole buffer into a Concat, where every kernel that uses the buffer can follow it there.
/// `steps` are those of one segment, in running order.
std::vector<Alias> alias_concat_parts(std::vector<Step>& steps, const AliasingContext& context);

}  // namespace kiln
