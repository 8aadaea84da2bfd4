#include "api/loan.hpp"
#include "support/format.hpp"

namespace kiln {

StateTurn::StateTurn(const State& state, const Engine::Impl& engine, Session* session)
    : state_(state.impl()), session_(session) {
  if (state_.engine.get() != &engine)
    refuse("this state belongs to another engine; make one with this engine's `state()`");
  if (state_.is_in_use.exchange(true, std::memory_order_acquire)) {
    refuse("this state is in use by another thread; give each stream its own, from `state()` or `copy()`");
  }
  if (session_) session_->use_state(&state_.store);
}

StateTurn::~StateTurn() {
  if (session_) {
    session_->use_state(nullptr);
    session_->use_sampling({}, {});
  }
  state_.is_in_use.store(false, std::memory_order_release);
}

std::map<std::string, std::string> Engine::state_pairs() const {
  const auto compiled = impl_->compiled();
  std::map<std::string, std::string> pairs;
  for (const StateSlot& slot : compiled->state.slots) pairs[inputs()[slot.input].name] = outputs()[slot.output].name;
  return pairs;
}

State Engine::state(std::optional<std::int64_t> max_length) const {
  if (impl_->compiled()->state.slots.empty()) {
    refuse(
        "this engine keeps no state. Build it with the setting `state`, which pairs each such input with the output "
        "that feeds it in the next run");
  }
  if (max_length.value_or(1) < 1) refuse("max_length must be at least 1, not {}", *max_length);
  return State(std::make_shared<State::Impl>(impl_, StateStore(max_length)));
}

State::State(std::shared_ptr<Impl> impl) : impl_(std::move(impl)) {}

std::int64_t State::length() const {
  const StateTurn turn(*this, *impl_->engine);
  return turn->length() + turn->dropped_tokens();
}
void State::reset() { StateTurn(*this, *impl_->engine)->reset(); }

State State::copy() const {
  const Loan session(*impl_->engine);
  session->queue().use_stream({});
  return State(std::make_shared<Impl>(impl_->engine, StateTurn(*this, *impl_->engine)->copy(session->queues())));
}

}  // namespace kiln
