#include "runtime/engine_impl.hpp"

#include "runtime/describe.hpp"
#include "runtime/feed.hpp"
#include "runtime/overwrite_weights.hpp"
#include "runtime/refit.hpp"

namespace kiln {

Engine::Impl::Impl(std::shared_ptr<const Compiled> compiled, std::unique_ptr<LiveCalibration> live)
    : inputs(specs_of(compiled->model.graph->inputs(), *compiled)),
      outputs(specs_of(compiled->model.graph->outputs(), *compiled)),
      compiled_(std::move(compiled)),
      current_(compiled_->plan.get()),
      live_(std::move(live)),
      calibrating_(live_ != nullptr) {}

std::shared_ptr<const Compiled> Engine::Impl::compiled() const {
  const std::lock_guard lock(mutex_);
  return compiled_;
}

void Engine::Impl::replace(std::shared_ptr<const Compiled> other) {
  std::vector<std::unique_ptr<Session>> stale;  // Freed after the lock, since that waits for the device.
  const std::lock_guard lock(mutex_);
  compiled_.swap(other);
  if (current_.exchange(compiled_->plan.get()) != compiled_->plan.get()) idle_.swap(stale);
}

std::shared_lock<std::shared_mutex> Engine::Impl::hold_weights() {
  const std::lock_guard behind_refit(gate_);
  return std::shared_lock(weights_mutex_);
}

void Engine::Impl::refit(const NamedWeights& weights) {
  const std::lock_guard turn(change_mutex_);
  const std::shared_ptr<const Compiled> old = compiled();
  const std::shared_ptr<const Compiled> fresh = refitted(*old, weights);
  if (!can_overwrite_weights(*old, *fresh)) return replace(fresh);
  const auto in_place = std::make_shared<const Compiled>(fresh->model, old);
  const std::lock_guard gate(gate_);
  const std::lock_guard no_runs(weights_mutex_);
  overwrite_weights(*old, *fresh);
  replace(in_place);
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
  replace(live_->finish(*compiled()));
  live_.reset();
  calibrating_ = false;
}

}  // namespace kiln
