#include "execute/session.hpp"

#include <algorithm>
#include <random>

#include "backends/reference/random.hpp"
#include "execute/faint_inputs.hpp"
#include "execute/feed.hpp"
#include "kiln/error.hpp"
#include "plan/reported_faults.hpp"
#include "support/format.hpp"

namespace kiln {
namespace {

class NewTensors final : public OutputSink {
 public:
  NewTensors(const Session& session, Memory memory)
      : session_(session), memory_(memory), tensors_(session.compiled().model.graph->outputs().size()) {}

  Address reserve(std::size_t index, const Ints& shape, std::size_t bytes) override {
    const DType dtype = session_.compiled().model.graph->outputs()[index].value.dtype();
    Tensor& tensor = tensors_[index];
    tensor = memory_.is_host() ? Tensor(dtype, shape)
                               : Tensor(dtype, shape, session_.queue().allocate_result(bytes), memory_);
    return {tensor.data(), memory_};
  }

  std::vector<Tensor> take() && { return std::move(tensors_); }

 private:
  const Session& session_;
  Memory memory_;
  std::vector<Tensor> tensors_;
};

bool any_on_gpu(std::span<const TensorView* const> views) {
  return std::ranges::any_of(views, [](const TensorView* view) { return view && !view->memory.is_host(); });
}

Seeds next_seeds(const Model& model) {
  const auto seed = static_cast<std::uint64_t>(model.config.seed.value_or(0));
  const std::uint64_t repeatable = reference::philox(seed, {(*model.sessions)++, 0})[0];
  if (model.config.seed) return {repeatable, repeatable};
  std::random_device entropy;
  return {repeatable, std::uniform_int_distribution<std::uint64_t>()(entropy)};
}

/// Whether every value of one type is a value of the other.
bool holds_all(DType to, DType from) {
  const auto is_signed = [](DType dtype) { return to_string(dtype).starts_with("int"); };
  if (to == from || from == DType::kBool) return true;
  return size_of(to) > size_of(from) && (is_float(to) || (is_integer(from) && (is_signed(to) || !is_signed(from))));
}

}  // namespace

std::optional<Ints> without_absent_axes(const Model& model, std::size_t output, const Ints& shape,
                                        const Bindings& symbols) {
  const auto absent = model.absent_axes.find(model.graph->outputs()[output].name);
  if (absent == model.absent_axes.end()) return shape;
  Ints kept;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    const std::optional<std::int64_t> is_absent = absent->second[axis].try_evaluate(symbols);
    if (!is_absent) return std::nullopt;
    if (*is_absent == 0 || shape[axis] != 1) kept.push_back(shape[axis]);
  }
  return kept;
}

/// Takes the results that are the state's or the plan's own, and passes on the rest in the shapes that the caller sees.
class Session::Sink final : public OutputSink {
 public:
  Sink(Session& session, OutputSink& callers, const Bindings& symbols)
      : session_(session), callers_(callers), symbols_(symbols) {}

  Address reserve(std::size_t index, const Ints& shape, std::size_t bytes) override {
    const Compiled& compiled = session_.compiled();
    const Model& model = compiled.model;
    if (session_.state_) {
      if (const auto address = session_.state_->reserve(compiled, session_.queues_, index, shape, bytes))
        return *address;
    }
    if (compiled.state.decoder && index + 1 == compiled.plan->graph->outputs().size()) return {session_.tokens_.data()};
    if (index >= model.graph->outputs().size()) return {};
    if (model.absent_axes.empty()) return callers_.reserve(index, shape, bytes);
    return callers_.reserve(index, without_absent_axes(model, index, shape, symbols_).value_or(shape), bytes);
  }
  std::optional<Address> fixed_address(std::size_t index) override {
    return session_.state_ ? session_.state_->cache_address(session_.compiled(), session_.queues_, index)
                           : std::nullopt;
  }
  void after_step(const Call& call, Queue& queue) override { callers_.after_step(call, queue); }

 private:
  Session& session_;
  OutputSink& callers_;
  const Bindings& symbols_;
};

Session::Session(std::shared_ptr<const Compiled> compiled)
    : compiled_(std::move(compiled)),
      queues_(*compiled_->devices),
      executor_(*compiled_->plan, queues_, next_seeds(compiled_->model)),
      shapes_(compiled_->model.graph->inputs().size()),
      addresses_(compiled_->plan->graph->inputs().size()),
      converted_(shapes_.size()) {}

Session::~Session() {
  try {
    queue().use_stream({});
    queue().synchronize();
    raise_reported_fault(queue(), kEarlierRun);
  } catch (const ValueError& fault) {
    Reporter().warn(fault.what());  // The caller's log may be gone by now.
  } catch (const Error&) {          // NOLINT(bugprone-empty-catch): a device that has failed runs nothing more.
  }
}

void Session::set_input(std::size_t index, const Ints& shape, Address address) {
  addresses_[index] = address;
  if (shapes_[index] == shape) return;
  shapes_[index] = shape;
  matched_ = false;
}

void Session::convert_input(std::size_t index, const TensorView& view, std::vector<Tensor>& copies) {
  const Port& port = compiled_->model.graph->inputs()[index];
  const DType dtype = port.value.dtype();
  Address address;
  if (is_aligned(view.data, size_of(view.dtype))) {
    if (view.dtype == dtype && view.is_dense()) return set_input(index, view.shape, {view.data, view.memory});
    Block captured;
    if (!view.memory.is_host() && view.size() > 0) {
      address = convert_on_device(view, dtype, queue().is_captured() ? captured : converted_[index]);
    }
  }
  if (!address.data) address = {copies.emplace_back(converted(host_copy(view, queue()), dtype, port.name)).data()};
  set_input(index, view.shape, address);
}

Address Session::convert_on_device(const TensorView& view, DType dtype, Block& block) {
  const bool is_safe = holds_all(dtype, view.dtype);
  if (!is_safe && queue().is_captured()) {
    refuse("a {} input cannot be checked for {} inside a CUDA graph capture; convert it first", to_string(view.dtype),
           to_string(dtype));
  }
  std::uint32_t doubt = 0;
  const std::size_t bytes = aligned_size(static_cast<std::size_t>(view.size()) * size_of(dtype));
  const Address to = queues_.reserve(block, bytes + sizeof doubt, view.memory);
  const Address word{is_safe ? nullptr : block.data() + bytes, view.memory};
  if (!is_safe) queues_.copy(word, {&doubt}, sizeof doubt);
  if (!compiled_->backend().convert(queue(), view, to.data, dtype, word.data)) return {};
  if (!is_safe) queues_.copy({&doubt}, word, sizeof doubt);
  return doubt == 0 ? to : Address();
}

void Session::use_state(StateStore* state) {
  matched_ = matched_ && !state && !state_;
  state_ = state;
}

void Session::use_sampling(std::span<const reference::Draw> draws, std::span<std::int64_t> tokens) {
  tokens_ = tokens;
  if (compiled_->state.decoder) addresses_.back() = {const_cast<reference::Draw*>(draws.data())};
}

const Bindings& Session::symbols() {
  if (matched_) return symbols_;
  if (state_) state_->feed(*compiled_, queues_, shapes_, addresses_);
  match_shapes(compiled_->model.graph->inputs(), shapes_, symbols_);
  compiled_->state.bind(symbols_, !state_, !tokens_.empty());
  if (state_) state_->make_room(*compiled_, queues_, symbols_);
  executor_.set_symbols(symbols_);
  matched_ = !state_;
  return symbols_;
}

bool Session::starts_caches_again() {
  const std::optional<std::size_t> flag = compiled_->state.cache_flag;
  if (!flag || !state_ || state_->length() == 0 || element_count(shapes_[*flag]) != 1) return false;
  bool has_past = false;
  queues_.copy({&has_past}, addresses_[*flag], sizeof has_past);
  return !has_past;
}

void Session::run(OutputSink& sink, std::vector<double>* times) {
  if (!starts_caches_again()) return run_plan(sink, times);
  // In other buffers, so that a run which fails changes nothing.
  StateStore before = state_->set_aside();
  try {
    run_plan(sink, times);
  } catch (...) {
    state_->roll_back(std::move(before));
    throw;
  }
}

void Session::note_callers_graph() {
  std::shared_ptr<const void> token = callers_graphs_.lock();
  if (!token) callers_graphs_ = token = std::make_shared<char>();
  queue().keep_for_capture(token);
}

void Session::run_plan(OutputSink& sink, std::vector<double>* times) {
  symbols();
  std::size_t own_input = shapes_.size();
  for (const StateSlot& slot : compiled_->state.slots) {
    if (slot.cache) addresses_[own_input++] = addresses_[slot.input];
  }
  // The caller may replay its graph beside any other run, so the graph gets activations of its own.
  std::optional<Executor> captured;
  if (queue().is_captured()) {
    captured.emplace(*compiled_->plan, queues_, Seeds(), &executor_).set_symbols(symbols_);
    note_callers_graph();
  }
  Executor& executor = captured ? *captured : executor_;
  Sink own(*this, sink, executor.symbols());
  raise_reported_fault(queue(), kEarlierRun);
  check_faint_inputs(*compiled_, shapes_, addresses_, queue());
  try {
    executor.run(addresses_, own, times);
  } catch (const ValueError&) {
    // A kernel's fault may be the cause, and must not be left for the next run.
    if (!queue().is_captured()) synchronize();
    throw;
  }
  raise_reported_fault(queue());
  if (!state_) return;
  const std::optional<Decoder>& decoder = compiled_->state.decoder;
  if (decoder && decoder->mask && tokens_.empty()) {
    const std::size_t mask = *decoder->mask;
    state_->keep_mask(queues_, compiled_->model.graph->inputs()[mask].value.dtype(), shapes_[mask], addresses_[mask]);
  }
  state_->commit(*compiled_, queues_, symbols_);
}

void Session::synchronize() {
  queue().synchronize();
  raise_reported_fault(queue());
}

void run_session(Session& session, std::span<const TensorView* const> inputs, Stream stream, OutputSink& sink) {
  const std::vector<Port>& ports = session.compiled().model.graph->inputs();
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i]) check_view(*inputs[i], ports[i], session.device_memory());
  }
  // Without a stream, GPU tensors are in the order of CUDA's default one.
  session.queue().use_stream(any_on_gpu(inputs) && !stream ? Stream(nullptr) : stream);

  std::vector<Tensor> copies;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i]) session.convert_input(i, *inputs[i], copies);
  }
  session.run(sink);
}

std::vector<Tensor> run_session(Session& session, std::span<const TensorView* const> inputs, Stream stream) {
  NewTensors results(session, any_on_gpu(inputs) ? session.device_memory() : Memory::host());
  run_session(session, inputs, stream, results);
  return std::move(results).take();
}

}  // namespace kiln
