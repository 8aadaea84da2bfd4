#include "execute/bound_shapes.hpp"

#include <utility>

namespace kiln {

BoundSegment& BoundShapes::find(const PlanSegment& segment, const Bindings& symbols, Memory memory) {
  constexpr std::size_t kMostShapes = 256, kFewShapes = 16;
  evaluate_into(segment.symbols, symbols, sizes_);
  if (const auto known = by_sizes_.find(sizes_); known != by_sizes_.end()) {
    recent_.splice(recent_.begin(), recent_, known->second);
    Entry& entry = recent_.front();
    if (&entry == seen_once_) seen_once_ = nullptr;
    if (!entry.bound) entry.bound = std::make_unique<BoundSegment>(segment, symbols, memory);
    return *entry.bound;
  }
  // Where shapes are many, most never come back. So the next new one takes over the memory of the last.
  std::unique_ptr<BoundSegment> bound;
  if (seen_once_ && recent_.size() > kFewShapes) {
    bound = std::move(std::exchange(seen_once_, nullptr)->bound);
    bound->rebind(symbols);
  } else {
    bound = std::make_unique<BoundSegment>(segment, symbols, memory);
  }
  seen_once_ = &recent_.emplace_front(Entry{sizes_, std::move(bound)});
  by_sizes_.emplace(sizes_, recent_.begin());
  if (recent_.size() > kMostShapes) {
    by_sizes_.erase(recent_.back().sizes);
    recent_.pop_back();
  }
  return *seen_once_->bound;
}

}  // namespace kiln
