#pragma once

#include <list>
#include <map>
#include <memory>

#include "plan/bound_segment.hpp"

namespace kiln {

/// One segment as it was bound for the latest shapes, in one context. Memory stays flat however many shapes come.
class BoundShapes {
 public:
  /// Allocates nothing for a shape that has come twice, or that is one of the first few.
  BoundSegment& find(const PlanSegment& segment, const Bindings& symbols, Memory memory);

 private:
  struct Entry {
    Ints sizes;
    std::unique_ptr<BoundSegment> bound;
  };

  std::list<Entry> recent_;  ///< The most recently used first.
  std::map<Ints, std::list<Entry>::iterator> by_sizes_;
  Entry* seen_once_ = nullptr;  ///< The newest, unless it has come again.
  Ints sizes_;
};

}  // namespace kiln
