#include "plan/arena.hpp"

#include <algorithm>
#include <map>
#include <set>

#include "plan/block.hpp"

namespace kiln {
namespace {

/// Best fit. Reusing what was just freed keeps a network's activations in the cache.
class FreeList {
 public:
  std::size_t take(std::size_t bytes) {
    if (const auto fit = by_size_.lower_bound({bytes, 0}); fit != by_size_.end()) {
      const auto [size, offset] = *fit;
      remove(offset);
      if (size > bytes) insert(offset + bytes, size - bytes);
      return offset;
    }
    std::size_t offset = end_;
    if (!by_offset_.empty() && by_offset_.rbegin()->first + by_offset_.rbegin()->second == end_) {
      offset = by_offset_.rbegin()->first;
      remove(offset);
    }
    end_ = offset + bytes;
    return offset;
  }

  void give(std::size_t offset, std::size_t bytes) {
    if (by_offset_.contains(offset + bytes)) bytes += remove(offset + bytes);
    if (auto before = by_offset_.lower_bound(offset); before != by_offset_.begin()) {
      --before;
      if (before->first + before->second == offset) {
        offset = before->first;
        bytes += remove(offset);
      }
    }
    insert(offset, bytes);
  }

  std::size_t end() const { return end_; }

 private:
  void insert(std::size_t offset, std::size_t bytes) {
    by_offset_.emplace(offset, bytes);
    by_size_.emplace(bytes, offset);
  }
  std::size_t remove(std::size_t offset) {
    const std::size_t bytes = by_offset_.extract(offset).mapped();
    by_size_.erase({bytes, offset});
    return bytes;
  }

  std::map<std::size_t, std::size_t> by_offset_;
  std::set<std::pair<std::size_t, std::size_t>> by_size_;
  std::size_t end_ = 0;
};

}  // namespace

ArenaLayout lay_out_arena(const PlanSegment& segment, const Bindings& symbols) {
  ArenaLayout layout{std::vector<std::size_t>(segment.buffers.size())};
  FreeList free;
  std::multimap<std::size_t, std::pair<std::size_t, std::size_t>> alive;  // Offset and size, by last step.
  // Buffers are listed in the order of their first steps.
  for (std::size_t i = 0; i < segment.buffers.size(); ++i) {
    const Buffer& buffer = segment.buffers[i];
    if (buffer.kind != Buffer::Kind::kArena) continue;
    for (; !alive.empty() && alive.begin()->first < buffer.first_step; alive.erase(alive.begin())) {
      free.give(alive.begin()->second.first, alive.begin()->second.second);
    }
    const std::size_t bytes = aligned_size(std::max<std::size_t>(bytes_of(buffer.value.type(), symbols), 1));
    layout.offsets[i] = free.take(bytes);
    alive.emplace(buffer.last_step, std::pair(layout.offsets[i], bytes));
  }
  layout.bytes = free.end();
  return layout;
}

}  // namespace kiln
