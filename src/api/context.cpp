#include <algorithm>
#include <atomic>
#include <utility>

#include "api/callers_buffers.hpp"
#include "api/loan.hpp"
#include "execute/feed.hpp"
#include "plan/reported_faults.hpp"
#include "support/format.hpp"

namespace kiln {

class Context::Impl final : public OutputSink {
 public:
  /// The context, for the length of one call.
  class Turn {
   public:
    explicit Turn(Impl& context) : context_(context) {
      if (context.in_use_.exchange(true, std::memory_order_acquire)) {
        refuse("this context is in use by another thread; give each thread its own, from `context()`");
      }
    }
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    ~Turn() { context_.in_use_.store(false, std::memory_order_release); }
    Impl* operator->() const { return &context_; }

   private:
    Impl& context_;
  };

  Impl(std::shared_ptr<Engine::Impl> engine, std::optional<State> state, Stream stream)
      : engine_(std::move(engine)),
        state_(std::move(state)),
        stream_(stream),
        inputs_(engine_->inputs.size()),
        outputs_(engine_->outputs.size()),
        output_shapes_(outputs_.size()) {
    hold_state(session());
  }
  Impl(const Impl&) = delete;
  Impl& operator=(const Impl&) = delete;
  ~Impl() override { engine_->retire_session(std::move(session_)); }

  void bind(std::string_view name, const TensorView& view) {
    const auto input = find_port(graph().inputs(), name);
    const auto output = find_port(graph().outputs(), name);
    if (!input && !output) {
      std::vector<Port> all = graph().inputs();
      all.insert(all.end(), graph().outputs().begin(), graph().outputs().end());
      refuse_port(all, name, "input or output");
    }
    const Port& port = input ? graph().inputs()[*input] : graph().outputs()[*output];
    if (input ? is_states(*input) : state_ && session_->compiled().state.is_state_output(*output)) {
      refuse("'{}' is part of this context's state, and cannot be bound", printable(port.name));
    }
    check_view(view, port, session_->device_memory());
    if (view.dtype != port.value.dtype()) {
      refuse("'{}' is {}, but its buffer is {}", printable(port.name), to_string(port.value.dtype()),
             to_string(view.dtype));
    }
    if (!view.is_dense() || !is_aligned(view.data, size_of(view.dtype))) {
      refuse("the buffer of '{}' must be row-major, with no gaps, and aligned for its type", printable(port.name));
    }
    std::optional<TensorView>& bound = input ? inputs_[*input] : outputs_[*output];
    if (input && !(bound && bound->data == view.data && bound->shape == view.shape)) has_run_ = false;
    bound = view;
  }

  void run(std::vector<double>* times = nullptr) {
    Session& session = feed();
    const auto turn = hold_state(session);
    has_run_ = false;
    run_once(session, *this, times);
    has_run_ = true;
    if (!engine_->calibrating() || state_) return;
    std::vector<const TensorView*> views;
    for (const auto& input : inputs_) views.push_back(&*input);
    engine_->observe(views, session.queue());
  }

  void warm_up(const InputShapes& shapes) {
    Session& session = this->session();
    std::vector<std::optional<Ints>> ordered(inputs_.size());
    for (const auto& [name, shape] : shapes) {
      const auto index = find_port(graph().inputs(), name);
      if (!index) refuse_port(graph().inputs(), name, "input");
      ordered[*index] = shape;
    }
    std::vector<Tensor> zeros;
    for (const TensorSpec& spec : engine_->inputs) {
      const std::size_t i = zeros.size();
      const Ints& shape = ordered[i] ? *ordered[i] : inputs_[i] ? inputs_[i]->shape : spec.opt;
      const Tensor& input = zeros.emplace_back(is_states(i) ? Tensor() : Tensor::zeros(spec.dtype, shape));
      if (!is_states(i)) session.set_input(i, shape, {input.data()});
    }
    struct Discard final : OutputSink {
      Address reserve(std::size_t /*index*/, const Ints& /*shape*/, std::size_t /*bytes*/) override { return {}; }
    } discard;
    // A shape is sure to be kept, and on a GPU gets its graph, the second time that it runs.
    for (int i = 0; i < 2; ++i) {
      const std::optional<State> scratch = state_ ? std::optional(state_->copy()) : std::nullopt;
      std::optional<StateTurn> turn;
      if (scratch) turn.emplace(*scratch, *engine_, &session);
      session.symbols();
      session.synchronize();
      try {
        run_once(session, discard);
        session.synchronize();
      } catch (const ValueError&) {  // NOLINT(bugprone-empty-catch): the zeros are at fault, as when they divide.
      }
    }
  }

  Ints output_shape(std::string_view name) {
    Session& session = feed();
    const auto index = find_port(graph().outputs(), name);
    if (!index) refuse_port(graph().outputs(), name, "output");
    if (state_ && session.compiled().state.is_state_output(*index))
      refuse("'{}' is part of this context's state", printable(name));
    if (has_run_) return output_shapes_[*index];
    const auto turn = hold_state(session);
    const Bindings& symbols = session.symbols();
    Ints shape;
    for (const Dim& dim : graph().outputs()[*index].value.shape()) {
      const auto size = dim.try_evaluate(symbols);
      if (size) shape.push_back(*size);
    }
    const std::optional<Ints> seen = without_absent_axes(session_->compiled().model, *index, shape, symbols);
    if (!seen || std::ssize(shape) != graph().outputs()[*index].value.rank()) {
      refuse("the shape of '{}' depends on the data, so it is known only after enqueue", printable(name));
    }
    return *seen;
  }

  Address reserve(std::size_t index, const Ints& shape, std::size_t bytes) override {
    output_shapes_[index] = shape;
    if (!outputs_[index]) return {};
    const TensorView& buffer = *outputs_[index];
    const std::string& name = engine_->outputs[index].name;
    if (buffer.bytes() < bytes) {
      refuse("the buffer of '{}' holds {} elements, but the result has the shape {}", printable(name), buffer.size(),
             to_string(shape));
    }
    const auto overlaps = [&](const std::optional<TensorView>& other) {
      return other && &*other != &buffer && overlap(*other, buffer, bytes);
    };
    if (std::ranges::any_of(inputs_, overlaps) || std::ranges::any_of(outputs_, overlaps)) {
      refuse("the buffer of '{}' overlaps that of another input or output", printable(name));
    }
    return {buffer.data, buffer.memory};
  }

  void set_stream(Stream stream) { stream_ = stream; }

  /// A new one once the engine has changed.
  Session& session() {
    if (!session_ || !engine_->is_current(session_->compiled())) {
      if (session_) raise_reported_fault(session_->queue(), kEarlierRun);
      engine_->retire_session(std::exchange(session_, std::make_unique<Session>(engine_->compiled())));
    }
    session_->queue().use_stream(stream_);
    return *session_;
  }

  void synchronize() {
    session_->queue().use_stream(stream_);
    session_->synchronize();
    engine_->raise_faults_of_retired_sessions();
  }

  double timed_run() {
    Session& session = feed();
    const auto turn = hold_state(session);
    const double milliseconds = session.queue().time([&] { run_once(session, *this); });
    session.synchronize();
    return milliseconds;
  }

 private:
  const Graph& graph() const { return *session_->compiled().model.graph; }

  bool is_states(std::size_t input) const { return state_ && session_->compiled().state.is_state_input(input); }

  std::optional<StateTurn> hold_state(Session& session) const {
    if (!state_) return std::nullopt;
    return std::optional<StateTurn>(std::in_place, *state_, *engine_, &session);
  }

  void run_once(Session& session, OutputSink& sink, std::vector<double>* times = nullptr) {
    const auto weights = engine_->hold_weights();
    session.run(sink, times);
    engine_->share_weights_if_captured(session);
  }

  Session& feed() {
    Session& session = this->session();
    for (std::size_t i = 0; i < inputs_.size(); ++i) {
      if (is_states(i)) continue;
      if (!inputs_[i]) refuse("the input '{}' is not bound", printable(engine_->inputs[i].name));
      session.set_input(i, inputs_[i]->shape, {inputs_[i]->data, inputs_[i]->memory});
    }
    return session;
  }

  std::shared_ptr<Engine::Impl> engine_;
  std::optional<State> state_;
  Stream stream_;
  std::unique_ptr<Session> session_;
  std::vector<std::optional<TensorView>> inputs_, outputs_;
  std::vector<Ints> output_shapes_;
  std::atomic<bool> in_use_ = false;
  bool has_run_ = false;  ///< Whether `output_shapes_` are those of the bound inputs.
};

Context Engine::context(Stream stream) const {
  return Context(std::make_unique<Context::Impl>(impl_, std::nullopt, stream));
}

Context Engine::context(const State& state, Stream stream) const {
  return Context(std::make_unique<Context::Impl>(impl_, state, stream));
}

Context::Context(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}
Context::Context(Context&& other) noexcept = default;
Context& Context::operator=(Context&& other) noexcept = default;
Context::~Context() = default;

void Context::bind(std::string_view name, const TensorView& buffer) { Impl::Turn(*impl_)->bind(name, buffer); }
void Context::set_stream(Stream stream) { Impl::Turn(*impl_)->set_stream(stream); }
void Context::enqueue() { Impl::Turn(*impl_)->run(); }
void Context::synchronize() { Impl::Turn(*impl_)->synchronize(); }
void Context::warmup(const InputShapes& shapes) { Impl::Turn(*impl_)->warm_up(shapes); }
Ints Context::output_shape(std::string_view name) { return Impl::Turn(*impl_)->output_shape(name); }
double Context::timed_run() { return Impl::Turn(*impl_)->timed_run(); }

std::vector<double> Context::profile() {
  std::vector<double> times;
  Impl::Turn(*impl_)->run(&times);
  return times;
}

}  // namespace kiln
