#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <shared_mutex>
#include <vector>

#include "compile/live_calibration.hpp"
#include "execute/session.hpp"
#include "kiln/engine.hpp"
#include "refit/overwrite_weights.hpp"
#include "refit/weight_files.hpp"

namespace kiln {

class Engine::Impl {
 public:
  explicit Impl(std::shared_ptr<const Compiled> compiled, std::unique_ptr<LiveCalibration> live = {});
  Impl(const Impl&) = delete;
  Impl& operator=(const Impl&) = delete;
  ~Impl();

  std::shared_ptr<const Compiled> compiled() const;
  /// Cheap enough for every run.
  bool is_current(const Compiled& compiled) const {
    return current_.load(std::memory_order_acquire) == compiled.plan.get();
  }
  /// Held while a run is enqueued, so that a refit can overwrite weights between runs.
  std::shared_lock<std::shared_mutex> hold_weights();
  /// After a run that the caller captured: gives its graph a share in the weights, and has refits update them.
  void share_weights_if_captured(const Session& session);
  /// Runs go on while the new weights are prepared.
  void refit(const NamedWeights& weights, const Dataset& calibration);

  std::unique_ptr<Session> borrow_session();
  void return_session(std::unique_ptr<Session> session);
  /// Frees a session that will run no more, unless a graph that the caller captured still reports its faults to it.
  void retire_session(std::unique_ptr<Session> session);
  void raise_faults_of_idle_sessions();
  void raise_faults_of_retired_sessions();

  bool calibrating() const { return calibrating_; }
  /// Shows a run's inputs to live calibration, which may finish with them.
  void observe(std::span<const TensorView* const> inputs, Queue& queue);
  void finish_calibration();

  const std::vector<TensorSpec> inputs, outputs;

 private:
  struct Threads;
  class CalibrationTurn;

  Threads& threads() const;
  /// The weights that the callers' graphs read, each set once.
  std::vector<DeviceWeights> captured_weights() const;
  void replace(std::shared_ptr<const Compiled> other);

  mutable std::atomic<Threads*> threads_;
  std::shared_ptr<const Compiled> compiled_;
  mutable std::atomic<const Plan*> current_;
  std::vector<std::weak_ptr<const DeviceWeights>> captured_;
  std::unique_ptr<LiveCalibration> live_;
  std::atomic<bool> calibrating_;
};

}  // namespace kiln
