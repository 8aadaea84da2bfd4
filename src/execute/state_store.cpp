#include "execute/state_store.hpp"

#include <algorithm>
#include <bit>

#include "execute/feed.hpp"
#include "support/format.hpp"

namespace kiln {
namespace {

constexpr std::int64_t kFirstCapacity = 256;

DType stored_type(const Graph& graph, const StateSlot& slot) {
  return slot.cache ? slot.cache->dtype : graph.inputs()[slot.input].value.dtype();
}

bool starts_empty(const StateSlot& slot, int axis) {
  return axis == slot.growing_axis || std::ranges::count(slot.length_axes, axis) > 0;
}

/// Optimum's merged decoders give an empty tensor for a cache that is to stay as it is.
bool is_merged_decoder(const Graph& graph) { return find_port(graph.inputs(), kCacheFlag).has_value(); }

/// The sizes of a state's first run: those of the other inputs, 0 for a length, and else those that the run will give
/// it. Any other is the batch of the first input, as the model may have given that another name.
Bindings first_sizes(const Graph& graph, const StateLayout& layout, std::span<const Ints> shapes) {
  Bindings sizes;
  std::optional<std::int64_t> batch;
  for (std::size_t i = 0; i < graph.inputs().size(); ++i) {
    const Shape& shape = graph.inputs()[i].value.shape();
    if (layout.is_state_input(i) || shape.size() != shapes[i].size()) continue;
    if (!batch && !shape.empty()) batch = shapes[i][0];
    for (std::size_t axis = 0; axis < shape.size(); ++axis) {
      if (!shape[axis].is_constant()) sizes.set(shape[axis].symbol_name(), shapes[i][axis]);
    }
  }
  for (const StateSlot& slot : layout.slots) {
    const Value input = graph.inputs()[slot.input].value;
    for (int axis = 0; axis < input.rank(); ++axis) {
      const std::string_view name = input.dim(axis).symbol_name();
      if (name.empty() || sizes.find(name)) continue;
      const Dim& next = graph.outputs()[slot.output].value.dim(axis);
      if (starts_empty(slot, axis) && next == input.dim(axis)) {
        refuse("the state '{}' keeps the length '{}', which nothing gives. Fix its sizes in the setting `inputs`",
               printable(graph.inputs()[slot.input].name), printable(name));
      }
      sizes.set(name, starts_empty(slot, axis) ? 0 : next.try_evaluate(sizes).value_or(batch.value_or(1)));
    }
  }
  return sizes;
}

/// A size of the first state may have been a guess, which the model must bear out.
void check_first_shape(const Compiled& compiled, const StateSlot& slot, const Ints& fed, const Ints& made) {
  for (int axis = 0; axis < std::ssize(fed); ++axis) {
    if (starts_empty(slot, axis) || fed[axis] == made[axis]) continue;
    refuse("the first shape of the state '{}' is not known: {} became {}. Fix its sizes in the setting `inputs`",
           printable(compiled.model.graph->inputs()[slot.input].name), to_string(fed), to_string(made));
  }
}

}  // namespace

std::size_t StateStore::Held::bytes() const {
  Ints whole = shape;
  if (capacity) whole[growing_axis] = *capacity;
  return static_cast<std::size_t>(element_count(whole)) * size_of(dtype);
}

void StateStore::wait_for_last_run(const Queues& queues) const {
  if (wait_for_last_run_) queues[Place::kDevice].with_stream(wait_for_last_run_);
}

void StateStore::mark_last_run(const Queues& queues) {
  if (queues.device_memory().is_host()) return;
  queues[Place::kDevice].with_stream(
      [&](void* stream) { wait_for_last_run_ = queues.backend(Place::kDevice).mark(stream); });
}

void StateStore::reset() {
  is_started_ = false;
  mask_.reset();
  first_step_inputs.reset();
  dropped_tokens_ = 0;
  ++changes_;
}

StateStore StateStore::copied(const Queues& queues, bool shares_caches) const {
  if (!is_started_) return StateStore(max_length_);
  StateStore other = *this;
  wait_for_last_run(queues);
  const auto part_from_original = [&](Held& held) {
    held.next_memory = {};
    if (shares_caches && held.capacity) return;
    const Block shared = std::exchange(held.memory, {});
    const Memory memory = queues.device_memory();
    queues.copy(queues.reserve(held.memory, held.bytes(), memory), {shared.data(), memory}, held.bytes());
  };
  std::ranges::for_each(other.held_, part_from_original);
  if (other.mask_) part_from_original(*other.mask_);
  queues[Place::kDevice].synchronize();  // The original's next run may be in any stream.
  return other;
}

StateStore StateStore::copy(const Queues& queues) const { return copied(queues, false); }
StateStore StateStore::checkpoint(const Queues& queues) const { return copied(queues, true); }

StateStore StateStore::set_aside() {
  StateStore before = *this;
  held_.clear();
  reset();
  return before;
}

void StateStore::roll_back(StateStore checkpoint) {
  checkpoint.wait_for_last_run_ = std::move(wait_for_last_run_);
  checkpoint.changes_ = changes_ + 1;
  *this = std::move(checkpoint);
}

std::optional<Tensor> StateStore::kept_mask(const Queues& queues) const {
  if (!mask_) return std::nullopt;
  wait_for_last_run(queues);
  return host_copy({mask_->memory.data(), mask_->dtype, mask_->shape, {}, queues.device_memory()},
                   queues[Place::kDevice]);
}

void StateStore::start(const Compiled& compiled, const Queues& queues, std::span<const Ints> shapes) {
  const Graph& graph = *compiled.model.graph;
  const std::vector<StateSlot>& slots = compiled.state.slots;
  const Bindings sizes = first_sizes(graph, compiled.state, shapes);
  held_.resize(slots.size());
  counted_slot_ =
      std::ranges::find_if(slots, [](const StateSlot& slot) { return slot.growing_axis.has_value(); }) - slots.begin();
  for (std::size_t i = 0; i < slots.size(); ++i) {
    Held& held = held_[i];
    held.dtype = stored_type(graph, slots[i]);
    held.shape = evaluate(graph.inputs()[slots[i].input].value.shape(), sizes);
    held.capacity = slots[i].cache ? std::optional<std::int64_t>(0) : std::nullopt;
    held.growing_axis = slots[i].growing_axis.value_or(0);
    if (slots[i].cache && element_count(held.shape) > 0) {
      refuse("the state '{}' must start empty, but another input has a size of the same name",
             printable(graph.inputs()[slots[i].input].name));
    }
    const Tensor zeros = Tensor::zeros(held.dtype, held.shape);
    queues.copy(queues.reserve(held.memory, zeros.bytes(), queues.device_memory()), {zeros.data()}, zeros.bytes());
  }
}

void StateStore::feed(const Compiled& compiled, const Queues& queues, std::span<Ints> shapes,
                      std::span<Address> addresses) {
  if (queues[Place::kDevice].is_captured()) refuse("a run with a state cannot be captured in a CUDA graph");
  wait_for_last_run(queues);
  if (!is_started_) start(compiled, queues, shapes);
  for (std::size_t i = 0; i < held_.size(); ++i) {
    const StateSlot& slot = compiled.state.slots[i];
    const Held& held = held_[i];
    if (held.dtype != stored_type(*compiled.model.graph, slot) || held.capacity.has_value() != slot.cache.has_value()) {
      refuse("the engine's precisions have changed since this state began; reset it");
    }
    shapes[slot.input] = held.shape;
    addresses[slot.input] = {held.memory.data(), queues.device_memory()};
  }
}

void StateStore::check_length(std::int64_t length) const {
  if (length <= max_length_.value_or(length)) return;
  refuse(
      "this run would bring the state from {} to {} positions, past its max_length of {}. Reset the state, or make a "
      "larger one",
      this->length(), length, *max_length_);
}

void StateStore::grow(Held& held, int axis, std::int64_t capacity, const Queues& queues) const {
  const std::span<const std::int64_t> shape = held.shape;
  const std::int64_t runs = element_count(shape.first(axis));
  const std::size_t position = static_cast<std::size_t>(element_count(shape.subspan(axis + 1))) * size_of(held.dtype);
  const std::size_t used = position * shape[axis];
  Ints larger_shape = held.shape;
  larger_shape[axis] = capacity;
  Block larger = used == 0 ? held.memory : Block();
  const Memory memory = queues.device_memory();
  queues.reserve(larger, bytes_of({held.dtype, to_shape(larger_shape)}, {}), memory);
  for (std::int64_t run = 0; run < runs && used > 0; ++run) {
    queues.copy({larger.data() + run * capacity * position, memory},
                {held.memory.data() + run * *held.capacity * position, memory}, used);
  }
  held.memory = std::move(larger);
  held.capacity = capacity;
}

void StateStore::make_room(const Compiled& compiled, const Queues& queues, Bindings& symbols) {
  const std::vector<StateSlot>& slots = compiled.state.slots;
  const Cache* counted =
      counted_slot_ < slots.size() && slots[counted_slot_].cache ? &*slots[counted_slot_].cache : nullptr;
  if (counted) check_length(counted->length.evaluate(symbols));
  // Caches of one length share a capacity, so it is settled before any of them grows.
  for (std::size_t i = 0; i < slots.size(); ++i) {
    if (!slots[i].cache) continue;
    const Dim& capacity = slots[i].cache->capacity;
    const std::int64_t needed = capacity.evaluate(symbols);
    const auto doubled = static_cast<std::int64_t>(std::bit_ceil(static_cast<std::uint64_t>(needed)));
    const bool is_limited = max_length_ && counted && counted->capacity == capacity;
    const std::int64_t larger = is_limited ? *max_length_ : std::max(doubled, kFirstCapacity);
    symbols.set(capacity.symbol_name(), needed <= *held_[i].capacity ? *held_[i].capacity : larger);
  }
  for (std::size_t i = 0; i < slots.size(); ++i) {
    const std::int64_t capacity = slots[i].cache ? slots[i].cache->capacity.evaluate(symbols) : 0;
    if (held_[i].capacity.value_or(0) != capacity) grow(held_[i], *slots[i].growing_axis, capacity, queues);
  }
}

std::optional<Address> StateStore::cache_address(const Compiled& compiled, const Queues& queues,
                                                 std::size_t output) const {
  for (std::size_t i = 0; i < held_.size(); ++i) {
    const StateSlot& slot = compiled.state.slots[i];
    if (slot.cache && slot.cache->output == output) return Address{held_[i].memory.data(), queues.device_memory()};
    if (slot.cache && slot.output == output) return Address();
  }
  return std::nullopt;
}

std::optional<Address> StateStore::reserve(const Compiled& compiled, const Queues& queues, std::size_t output,
                                           const Ints& shape, std::size_t bytes) {
  for (std::size_t i = 0; i < held_.size(); ++i) {
    const StateSlot& slot = compiled.state.slots[i];
    if (slot.output != output) continue;
    const bool stays = bytes == 0 && is_merged_decoder(*compiled.model.graph);
    if (!is_started_ && !stays) check_first_shape(compiled, slot, held_[i].shape, shape);
    if (i == counted_slot_) check_length(shape.at(*slot.growing_axis));
    held_[i].next_shape = shape;
    // With room to spare, so that a state that grows seldom allocates.
    return queues.reserve(held_[i].next_memory, slot.growing_axis ? std::bit_ceil(bytes) : bytes,
                          queues.device_memory());
  }
  return std::nullopt;
}

void StateStore::keep_mask(const Queues& queues, DType dtype, const Ints& shape, Address address) {
  Held& mask = mask_ ? *mask_ : mask_.emplace(Held{});
  mask.dtype = dtype;
  mask.shape = shape;
  queues.copy(queues.reserve(mask.memory, std::bit_ceil(mask.bytes()), queues.device_memory()), address, mask.bytes());
}

void StateStore::commit(const Compiled& compiled, const Queues& queues, const Bindings& symbols) {
  mark_last_run(queues);
  for (std::size_t i = 0; i < held_.size(); ++i) {
    const StateSlot& slot = compiled.state.slots[i];
    Held& held = held_[i];
    if (slot.cache) {
      held.shape[*slot.growing_axis] = slot.cache->length.evaluate(symbols);
    } else if (element_count(held.next_shape) > 0 || !is_merged_decoder(*compiled.model.graph)) {
      std::swap(held.shape, held.next_shape);
      std::swap(held.memory, held.next_memory);
    }
    if (i != counted_slot_) continue;
    const std::int64_t kept = held.shape[*slot.growing_axis];
    if (const std::optional<Decoder>& decoder = compiled.state.decoder; decoder && !slot.cache) {
      const std::int64_t read = compiled.model.graph->inputs()[decoder->tokens].value.dim(1).evaluate(symbols);
      dropped_tokens_ += std::max<std::int64_t>(length() + read - kept, 0);
    }
    length_ = kept;
  }
  is_started_ = true;
  ++changes_;
}

}  // namespace kiln
