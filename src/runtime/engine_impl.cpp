#include "runtime/engine_impl.hpp"

#include "runtime/describe.hpp"
#include "runtime/feed.hpp"

namespace kiln {

Engine::Impl::Impl(std::shared_ptr<const Compiled> compiled, std::unique_ptr<LiveCalibration> live)
    : inputs(specs_of(compiled->model.graph->inputs(), *compiled)),
      outputs(specs_of(compiled->model.graph->outputs(), *compiled)),
      compiled_(std::move(compiled)),
      current_(compiled_.get()),
      live_(std::move(live)),
      calibrating_(live_ != nullptr) {}

std::shared_ptr<const Compiled> Engine::Impl::compiled() const {
  const std::lock_guard lock(mutex_);
  return compiled_;
}

void Engine::Impl::update(const std::function<std::shared_ptr<const Compiled>(const Compiled&)>& change) {
  const std::lock_guard turn(change_mutex_);
  std::shared_ptr<const Compiled> other = change(*compiled());
  std::vector<std::unique_ptr<Session>> stale;  // Freed after the lock, since that waits for the device.
  const std::lock_guard lock(mutex_);
  compiled_.swap(other);
  current_ = compiled_.get();
  idle_.swap(stale);
}

std::unique_ptr<Session> Engine::Impl::borrow_session() {
  std::unique_lock lock(mutex_);
  if (idle_.empty()) {
    std::shared_ptr<const Compiled> compiled = compiled_;
    lock.unlock();
    return std::make_unique<Session>(std::move(compiled));
  }
  std::unique_ptr<Session> session = std::move(idle_.back());
  idle_.pop_back();
  return session;
}

void Engine::Impl::return_session(std::unique_ptr<Session> session) {
  const std::lock_guard lock(mutex_);
  if (is_current(session->compiled())) idle_.push_back(std::move(session));
}

void Engine::Impl::observe(std::span<const TensorView* const> views, Queue& queue) {
  Batch batch;
  for (const TensorView* view : views) {
    const TensorSpec& spec = inputs[batch.size()];
    batch.push_back({spec.name, converted(host_copy(*view, queue), spec.dtype, spec.name)});
  }
  const std::lock_guard turn(change_mutex_);
  if (!live_) return;
  live_->observe(batch);
  if (live_->has_enough()) finish_calibration();
}

void Engine::Impl::finish_calibration() {
  const std::lock_guard turn(change_mutex_);
  if (!live_) return;
  update([&](const Compiled& wide) { return live_->finish(wide); });
  live_.reset();
  calibrating_ = false;
}

}  // namespace kiln
