#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include "kiln/engine.hpp"
#include "runtime/live_calibration.hpp"
#include "runtime/session.hpp"

namespace kiln {

class Engine::Impl {
 public:
  explicit Impl(std::shared_ptr<const Compiled> compiled, std::unique_ptr<LiveCalibration> live = {});

  std::shared_ptr<const Compiled> compiled() const;
  /// Cheap enough for every run.
  bool is_current(const Compiled& compiled) const { return current_.load(std::memory_order_acquire) == &compiled; }
  /// Swaps in what `change` makes of the current model. Changes take turns; runs go on meanwhile.
  void update(const std::function<std::shared_ptr<const Compiled>(const Compiled&)>& change);

  std::unique_ptr<Session> borrow_session();
  void return_session(std::unique_ptr<Session> session);

  bool calibrating() const { return calibrating_; }
  /// Shows a run's inputs to live calibration, which may finish with them.
  void observe(std::span<const TensorView* const> inputs, Queue& queue);
  void finish_calibration();

  const std::vector<TensorSpec> inputs, outputs;

 private:
  mutable std::mutex mutex_;
  std::shared_ptr<const Compiled> compiled_;
  std::atomic<const Compiled*> current_;
  std::vector<std::unique_ptr<Session>> idle_;

  std::recursive_mutex change_mutex_;
  std::unique_ptr<LiveCalibration> live_;
  std::atomic<bool> calibrating_;
};

}  // namespace kiln
