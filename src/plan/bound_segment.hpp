#pragma once

#include <span>
#include <vector>

#include "plan/arena.hpp"
#include "plan/block.hpp"

namespace kiln {

/// A segment prepared for one set of sizes, in one context.
class BoundSegment {
 public:
  BoundSegment(const PlanSegment& segment, const Bindings& symbols, Memory memory);
  /// Prepares it for other sizes, which is much quicker than making another. If this throws, it is of no further use.
  void rebind(const Bindings& symbols);

  std::size_t activation_bytes() const { return layout_.bytes; }
  std::size_t workspace_bytes() const { return workspace_bytes_; }

  /// An imported or exported buffer, whose address the caller fills in.
  struct Shared {
    const Buffer* buffer;
    std::size_t bytes = 0;
  };
  const std::vector<Shared>& shared() const { return shared_; }
  void set_address(const Shared& shared, void* address);
  /// Points the calls at those addresses, and at an arena that holds the activations and then the workspace.
  void place(std::byte* arena, const std::int64_t* skipped_rows = nullptr);

  void run(Queue& queue);
  /// Runs one step at a time, and appends the milliseconds of each.
  void profile(Queue& queue, std::vector<double>& times, const std::function<void(const Call&)>& after_step);
  std::vector<Call> release_calls() && { return std::move(calls_); }

 private:
  const PlanSegment* segment_;
  Memory memory_;
  ArenaLayout layout_;
  std::size_t workspace_bytes_ = 0;
  std::vector<Shared> shared_;
  std::vector<void*> addresses_;  ///< By buffer.
  std::byte* arena_ = nullptr;
  bool moved_ = true;
  std::vector<Call> calls_;
  std::unique_ptr<Sequence> sequence_;
};

Trial make_trial(std::span<const PlanSegment* const> segments, const Bindings& symbols, const Backend& backend);

}  // namespace kiln
