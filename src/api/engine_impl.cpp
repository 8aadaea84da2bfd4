#include "api/engine_impl.hpp"

#include <algorithm>
#include <chrono>
#include <thread>
#include <tuple>
#include <utility>

#include "execute/feed.hpp"
#include "plan/describe.hpp"
#include "plan/reported_faults.hpp"
#include "refit/overwrite_weights.hpp"
#include "refit/refit.hpp"
#include "support/fork.hpp"
#include "support/format.hpp"

namespace kiln {
namespace {

void raise_faults_of(std::span<const std::unique_ptr<Session>> sessions) {
  for (const auto& session : sessions) {
    session->queue().use_stream({});
    raise_reported_fault(session->queue(), kEarlierRun);
  }
}

/// The driver tells us a little late, on a thread of its own, that a caller has destroyed a graph.
void await_destroyed_graphs(const auto& are_gone) {
  using namespace std::chrono_literals;
  const auto deadline = std::chrono::steady_clock::now() + 2s;
  while (!are_gone() && std::chrono::steady_clock::now() < deadline) std::this_thread::sleep_for(1ms);
}

}  // namespace

/// What the threads of one process share. A forked child abandons its parent's, whose locks may be held for ever.
struct Engine::Impl::Threads {
  const unsigned depth = fork_depth();

  std::mutex mutex;  ///< Of `compiled_`, `captured_` and the sessions.
  std::vector<std::unique_ptr<Session>> idle, retired;

  std::shared_mutex weights;
  /// New runs wait here behind a refit, which they would otherwise starve.
  std::mutex gate;

  std::recursive_mutex change;  ///< Held by a refit, and by whoever uses `live_`.
  std::atomic<int> in_calibration = 0;
  bool calibration_is_torn = false;
};

class Engine::Impl::CalibrationTurn {
 public:
  explicit CalibrationTurn(Threads& threads) : threads_(threads), turn_(threads.change) {
    if (threads.calibration_is_torn) {
      fail("this process was forked while another thread was calibrating the engine; finish the calibration first");
    }
    ++threads_.in_calibration;
  }
  CalibrationTurn(const CalibrationTurn&) = delete;
  CalibrationTurn& operator=(const CalibrationTurn&) = delete;
  ~CalibrationTurn() { --threads_.in_calibration; }

 private:
  Threads& threads_;
  std::lock_guard<std::recursive_mutex> turn_;
};

Engine::Impl::Impl(std::shared_ptr<const Compiled> compiled, std::unique_ptr<LiveCalibration> live)
    : inputs(specs_of(compiled->model.graph->inputs(), *compiled)),
      outputs(specs_of(compiled->model.graph->outputs(), *compiled)),
      threads_(new Threads),
      compiled_(std::move(compiled)),
      current_(compiled_->plan.get()),
      live_(std::move(live)),
      calibrating_(live_ != nullptr) {}

Engine::Impl::~Impl() {
  const Threads& last = threads();
  if (last.calibration_is_torn) std::ignore = live_.release();
  delete &last;
}

Engine::Impl::Threads& Engine::Impl::threads() const {
  Threads* known = threads_.load(std::memory_order_acquire);
  if (known->depth == fork_depth()) return *known;
  auto fresh = std::make_unique<Threads>();
  fresh->calibration_is_torn = calibrating_ && (known->calibration_is_torn || known->in_calibration > 0);
  const std::lock_guard lock(fresh->mutex);
  if (!threads_.compare_exchange_strong(known, fresh.get())) return *known;
  current_ = compiled_->plan.get();  // The fork may have come in the middle of `replace`.
  return *fresh.release();
}

std::shared_ptr<const Compiled> Engine::Impl::compiled() const {
  const std::lock_guard lock(threads().mutex);
  return compiled_;
}

void Engine::Impl::replace(std::shared_ptr<const Compiled> other) {
  std::vector<std::unique_ptr<Session>> stale;  // Freed after the lock, since that waits for the device.
  std::unique_lock lock(threads().mutex);
  compiled_.swap(other);
  if (current_.exchange(compiled_->plan.get()) != compiled_->plan.get()) threads().idle.swap(stale);
  lock.unlock();
  for (auto& session : stale) retire_session(std::move(session));
}

std::shared_lock<std::shared_mutex> Engine::Impl::hold_weights() {
  const std::lock_guard behind_refit(threads().gate);
  return std::shared_lock(threads().weights);
}

void Engine::Impl::share_weights_if_captured(const Session& session) {
  const auto weights = session.queue().is_captured() ? DeviceWeights::of(session.compiled()) : std::nullopt;
  if (!weights) return;
  const auto shared = std::make_shared<const DeviceWeights>(*weights);
  session.queue().keep_for_capture(shared);
  const std::lock_guard lock(threads().mutex);
  std::erase_if(captured_, [](const auto& held) { return held.expired(); });
  captured_.push_back(shared);
}

std::vector<DeviceWeights> Engine::Impl::captured_weights() const {
  std::vector<DeviceWeights> all;
  const std::lock_guard lock(threads().mutex);
  for (const auto& held : captured_) {
    const auto weights = held.lock();
    if (weights && std::ranges::none_of(all, [&](const auto& known) { return known.has_memory_of(*weights); })) {
      all.push_back(*weights);
    }
  }
  return all;
}

void Engine::Impl::refit(const NamedWeights& weights, const Dataset& calibration) {
  const std::lock_guard turn(threads().change);
  const std::shared_ptr<const Compiled> old = compiled();
  if (!calibration.empty()) {
    await_destroyed_graphs([&] { return captured_weights().empty(); });
    if (!captured_weights().empty()) {
      refuse("new ranges cannot reach a CUDA graph that you captured; destroy that graph first");
    }
    return replace(recalibrated(*old, weights, calibration));
  }
  const std::shared_ptr<const Compiled> fresh = refitted(*old, weights);
  const auto in_use = DeviceWeights::of(*old), source = DeviceWeights::of(*fresh);
  if (!in_use || !source) return replace(fresh);
  // Sessions outlive a refit that keeps the plan, and check inputs by the model that they began with.
  const bool keeps_plan = reads_only_device_weights(*old->plan) && in_use->has_layout_of(*source) &&
                          fresh->model.faint_limits == old->model.faint_limits;
  const auto next = keeps_plan ? std::make_shared<const Compiled>(fresh->model, old) : fresh;

  const bool needs_new_check = !covers(old->model.faint_limits, fresh->model.faint_limits);
  const auto suits = [&](const DeviceWeights& target) { return target.has_layout_of(*source) && !needs_new_check; };
  await_destroyed_graphs([&] { return std::ranges::all_of(captured_weights(), suits); });

  const std::lock_guard gate(threads().gate);
  const std::lock_guard no_runs(threads().weights);
  std::vector<DeviceWeights> targets = captured_weights();
  if (!std::ranges::all_of(targets, suits)) {
    refuse("these weights need other kernels than those in a CUDA graph that you captured; destroy that graph first");
  }
  if (keeps_plan) {
    std::erase_if(targets, [&](const DeviceWeights& target) { return target.has_memory_of(*in_use); });
    targets.push_back(*in_use);
  }
  if (!targets.empty()) overwrite_weights(targets, *source, old->backend());
  replace(next);
}

std::unique_ptr<Session> Engine::Impl::borrow_session() {
  std::unique_lock lock(threads().mutex);
  if (threads().idle.empty()) {
    std::shared_ptr<const Compiled> compiled = compiled_;
    lock.unlock();
    return std::make_unique<Session>(std::move(compiled));
  }
  std::unique_ptr<Session> session = std::move(threads().idle.back());
  threads().idle.pop_back();
  return session;
}

void Engine::Impl::return_session(std::unique_ptr<Session> session) {
  std::unique_lock lock(threads().mutex);
  if (is_current(session->compiled())) return threads().idle.push_back(std::move(session));
  lock.unlock();
  retire_session(std::move(session));
}

void Engine::Impl::retire_session(std::unique_ptr<Session> session) {
  if (!session || !session->serves_callers_graph()) return;
  std::vector<std::unique_ptr<Session>> needless;  // Freed after the lock.
  const std::lock_guard lock(threads().mutex);
  for (auto& earlier : std::exchange(threads().retired, {})) {
    (earlier->serves_callers_graph() ? threads().retired : needless).push_back(std::move(earlier));
  }
  threads().retired.push_back(std::move(session));
}

void Engine::Impl::raise_faults_of_idle_sessions() {
  const std::lock_guard lock(threads().mutex);
  raise_faults_of(threads().idle);
}

void Engine::Impl::raise_faults_of_retired_sessions() {
  const std::lock_guard lock(threads().mutex);
  raise_faults_of(threads().retired);
}

void Engine::Impl::observe(std::span<const TensorView* const> views, Queue& queue) {
  Batch batch;
  for (const TensorView* view : views) {
    const TensorSpec& spec = inputs[batch.size()];
    batch.push_back({spec.name, converted(host_copy(*view, queue), spec.dtype, spec.name)});
  }
  const CalibrationTurn turn(threads());
  if (!live_ || live_->has_enough()) return;
  live_->observe(batch);
  if (!live_->has_enough()) return;
  try {
    finish_calibration();
  } catch (const Error& error) {
    // The run that happens to come last is not at fault, and has its answer.
    reporter_of(compiled()->model.config).warn(format("the engine stays in FP32: {}", error.what()));
  }
}

void Engine::Impl::finish_calibration() {
  const CalibrationTurn turn(threads());
  if (!live_) return;
  replace(live_->finish(*compiled()));
  live_.reset();
  calibrating_ = false;
}

}  // namespace kiln
