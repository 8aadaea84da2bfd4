// What a call holds while it runs.
#pragma once

#include <atomic>
#include <memory>
#include <optional>

#include "api/engine_impl.hpp"

namespace kiln {

class State::Impl {
 public:
  Impl(std::shared_ptr<Engine::Impl> owner, StateStore contents)
      : engine(std::move(owner)), store(std::move(contents)) {}

  const std::shared_ptr<Engine::Impl> engine;
  StateStore store;
  std::atomic<bool> is_in_use = false;
};

/// A state, for the length of one call. Refuses one that is another engine's, or that another thread is using.
class StateTurn {
 public:
  /// With a `session`, has that run on the state meanwhile.
  StateTurn(const State& state, const Engine::Impl& engine, Session* session = nullptr);
  StateTurn(const StateTurn&) = delete;
  StateTurn& operator=(const StateTurn&) = delete;
  ~StateTurn();

  StateStore* operator->() const { return &state_.store; }

 private:
  State::Impl& state_;
  Session* session_;
};

/// A session from the engine's pool, for the length of one call.
class Loan {
 public:
  explicit Loan(Engine::Impl& engine) : engine_(engine), session_(engine.borrow_session()) {}
  Loan(const Loan&) = delete;
  Loan& operator=(const Loan&) = delete;
  ~Loan() { engine_.return_session(std::move(session_)); }

  Session& operator*() const { return *session_; }
  Session* operator->() const { return session_.get(); }

 private:
  Engine::Impl& engine_;
  std::unique_ptr<Session> session_;
};

}  // namespace kiln
