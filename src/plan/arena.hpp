#pragma once

#include <cstddef>
#include <vector>

#include "plan/plan.hpp"

namespace kiln {

struct ArenaLayout {
  std::vector<std::size_t> offsets;  ///< By buffer; meaningful for those in the arena.
  std::size_t bytes = 0;
};

/// Places a segment's own buffers so that those alive at one time do not overlap.
ArenaLayout lay_out_arena(const PlanSegment& segment, const Bindings& symbols);

}  // namespace kiln
