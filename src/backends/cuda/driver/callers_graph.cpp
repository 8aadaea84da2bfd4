#include "backends/cuda/driver/callers_graph.hpp"

#include <cstdlib>
#include <mutex>
#include <system_error>
#include <thread>

#include "support/fork.hpp"

namespace kiln::cuda {
namespace {

using KeptResources = std::vector<std::shared_ptr<const void>>;

/// Held while resources are freed, and for good once the process exits, when the driver is no longer safe to call.
std::mutex& release_turn() {
  static std::mutex* const turn = [] {
    std::atexit([] {
      if (driver().opened_at == fork_depth()) release_turn().lock();
    });
    return new std::mutex;
  }();
  return *turn;
}

/// The driver calls this on a thread from which it must not be called back.
void release_later(void* resources) {
  try {
    std::thread([resources] {
      const std::lock_guard turn(release_turn());
      delete static_cast<KeptResources*>(resources);
    }).detach();
  } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): with no thread to free it, the memory stays.
  }
}

}  // namespace

void CallersGraph::keep(Handle stream, std::shared_ptr<const void> resource) {
  constexpr unsigned kNoDestructorSync = 1, kMoveReferences = 1;
  int status = 0;
  std::uint64_t id = 0;
  Handle graph = nullptr;
  check(driver().capture_info(stream, &status, &id, &graph, nullptr, nullptr, nullptr), "read the caller's capture");
  // A capture that has failed has no graph, and the next launch says so.
  if (!graph) return;
  if (!kept_ || id != capture_id_) {
    release_turn();
    auto fresh = std::make_unique<KeptResources>();
    Handle owner = nullptr;
    check(driver().create_user_object(&owner, fresh.get(), release_later, 1, kNoDestructorSync), "share memory");
    KeptResources* const owned = fresh.release();
    check(driver().retain_user_object(graph, owner, 1, kMoveReferences), "share memory with the caller's graph");
    kept_ = owned;
    capture_id_ = id;
  }
  kept_->push_back(std::move(resource));
}

bool is_being_captured(Handle stream) {
  int status = 0;
  check(driver().is_capturing(stream, &status), "use the caller's stream");
  return status != 0;
}

}  // namespace kiln::cuda
