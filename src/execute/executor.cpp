#include "execute/executor.hpp"

#include <cstring>

#include "backends/reference/random.hpp"
#include "execute/sizing_node.hpp"
#include "support/format.hpp"
#include "support/hash.hpp"

namespace kiln {
namespace {

std::size_t side_of(Memory memory) { return memory.is_host() ? 0 : 1; }

}  // namespace

Queues::Queues(const Devices& devices)
    : devices_(&devices),
      device_memory_(devices[Place::kDevice].memory()),
      device_(devices[Place::kDevice].create_queue()),
      fallback_(devices.has_fallback() ? devices[Place::kFallback].create_queue() : nullptr) {}

Address Queues::reserve(Block& block, std::size_t bytes, Memory memory) const {
  const bool on_device = memory == device_memory_;
  block.reserve(bytes, on_device ? &backend(Place::kDevice) : nullptr);
  if (on_device && device_->is_captured()) device_->keep_for_capture(block.memory());
  return {block.data(), memory};
}

Executor::Executor(const Plan& plan, const Queues& queues, const Seeds& seeds, const Executor* twin)
    : plan_(plan), queues_(queues), states_(plan.segments.size()), outputs_(plan.graph->outputs().size()) {
  for (const Port& port : plan.graph->outputs()) {
    const Value buffer = dense(port.value).buffer;
    slot_of(buffer).outputs.push_back(output_buffers_.size());
    output_buffers_.push_back(buffer);
  }
  for (std::size_t i = 0; i < states_.size(); ++i) {
    for (const auto& inner : plan.segments[i].subplans) {
      const Executor* inner_twin = twin ? twin->states_[i].inner[states_[i].inner.size()].get() : nullptr;
      states_[i].inner.push_back(std::make_unique<Executor>(*inner, queues, seeds, inner_twin));
    }
    if (states_[i].inner.empty()) continue;
    states_[i].steering = queues.backend(Place::kDevice).create_steering(queues[Place::kDevice]);
  }
  for (const Node* node : plan.graph->nodes()) {
    if (!node->op.is<op::RandomState>()) continue;
    if (twin) {
      const Slot& shared = slots_[node->output()] = twin->slots_.at(node->output());
      queues[Place::kDevice].keep_for_capture(shared.storage[1].memory());
    } else {
      start_generator(node->output(), seeds);
    }
  }
}

void Executor::start_generator(Value state, const Seeds& seeds) {
  const op::RandomState& generator = *state.as<op::RandomState>();
  const reference::GeneratorState first{
      mix_hash(generator.repeatable ? seeds.repeatable : seeds.others, static_cast<std::uint64_t>(generator.stream)),
      0};
  Slot& slot = slot_of(state);
  slot.bytes = sizeof first;
  slot.data[0] = std::memcpy(slot.storage[0].reserve(sizeof first, nullptr), &first, sizeof first);
  // Now, since a run that its caller captures can upload nothing.
  fetch(state, queues_.device_memory());
}

void Executor::set_symbols(const Bindings& symbols) {
  for (const Guard* guard : plan_.input_guards) check_guard(*guard, symbols);
  symbols_ = symbols;
}

void Executor::run(std::span<const Address> inputs, OutputSink& sink, std::vector<double>* times) {
  sink_ = &sink;
  for (Output& output : outputs_) output.reserved = false;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const Value input = plan_.graph->inputs()[i].value;
    if (plan_.graph->users(input).empty() && !slots_.contains(input)) continue;
    const std::size_t bytes = bytes_of(input.type(), symbols_);
    Slot& slot = slot_of(input);
    const std::size_t side = side_of(inputs[i].memory);
    slot.bytes = bytes;
    slot.data[1 - side] = nullptr;
    slot.data[side] = inputs[i].data;
    if (is_usable(inputs[i])) continue;
    const Address staged = queues_.reserve(slot.storage[side], bytes, inputs[i].memory);
    queues_.copy(staged, inputs[i], bytes);
    slot.data[side] = staged.data;
  }

  for (std::size_t i = 0; i < states_.size(); ++i) {
    const PlanSegment& segment = plan_.segments[i];
    in_last_steps_ = !segment.sizing && i + 1 == states_.size();
    if (!segment.sizing) {
      run_steps(segment, states_[i], times);
    } else if (times) {
      times->push_back(queues_[Place::kDevice].time([&] { SizingNode(*this, segment, states_[i]).run(); }));
    } else {
      SizingNode(*this, segment, states_[i]).run();
    }
  }

  for (std::size_t i = 0; i < outputs_.size(); ++i) {
    const Address to = reserve_output(i);
    const Slot& slot = slot_of(output_buffers_[i]);
    if (!to.data || slot.bytes == 0) continue;
    const bool from_host = slot.data[0] && (to.memory.is_host() || !slot.data[1]);
    const Address from = from_host ? Address{slot.data[0]} : Address{slot.data[1], queues_.device_memory()};
    if (from.data != to.data) queues_.copy(to, from, slot.bytes);
  }
}

void Executor::run_steps(const PlanSegment& segment, SegmentState& state, std::vector<double>* times) {
  const Memory memory = queues_.backend(segment.place).memory();
  BoundSegment& ready = state.bound.find(segment, symbols_, memory);
  for (const BoundSegment::Shared& shared : ready.shared()) {
    const Value value = shared.buffer->value;
    const bool imported = shared.buffer->kind == Buffer::Kind::kImported;
    ready.set_address(shared, (imported ? fetch(value, memory) : make_room(value, shared.bytes, memory)).data);
  }
  const std::size_t arena_bytes = ready.activation_bytes() + ready.workspace_bytes();
  ready.place(static_cast<std::byte*>(queues_.reserve(arenas_[side_of(memory)], arena_bytes, memory).data),
              skipped_rows_);
  Queue& queue = queues_[segment.place];
  if (!times) return ready.run(queue);
  ready.profile(queue, *times, [&](const Call& call) { sink_->after_step(call, queue); });
}

Executor::Slot& Executor::slot_of(Value value) {
  const auto [entry, is_new] = slots_.try_emplace(value);
  if (const Tensor* constant = is_new ? value.constant() : nullptr) {
    entry->second.bytes = constant->bytes();
    entry->second.data[0] = constant->data();
    if (const auto copy = plan_.uploaded.find(value); copy != plan_.uploaded.end())
      entry->second.data[1] = copy->second;
  }
  return entry->second;
}

bool Executor::is_usable(Address address) const {
  const bool on_device = address.memory == queues_.device_memory();
  return address.data && is_aligned(address.data, on_device ? queues_.backend(Place::kDevice).alignment() : 1);
}

Address Executor::fetch(Value value, Memory memory) {
  Slot& slot = slot_of(value);
  const std::size_t side = side_of(memory);
  if (!slot.data[side]) {
    const Address to = queues_.reserve(slot.storage[side], slot.bytes, memory);
    queues_.copy(to, {slot.data[1 - side], side == 0 ? queues_.device_memory() : Memory::host()}, slot.bytes);
    slot.data[side] = to.data;
  }
  return {slot.data[side], memory};
}

Address Executor::make_room(Value value, std::size_t bytes, Memory memory) {
  Slot& slot = slot_of(value);
  const std::size_t side = side_of(memory);
  slot.bytes = bytes;
  slot.data[1 - side] = nullptr;
  // Until the last segment runs its steps, an output's shape may still be unknown. A cache's never is.
  const auto has_shape = [&](std::size_t output) {
    return in_last_steps_ || value.as<op::Append>() != nullptr || sink_->fixed_address(output).has_value();
  };
  Address address = !slot.outputs.empty() && has_shape(slot.outputs[0]) ? reserve_output(slot.outputs[0]) : Address{};
  if (address.memory != memory || !is_usable(address)) address = queues_.reserve(slot.storage[side], bytes, memory);
  slot.data[side] = address.data;
  return address;
}

Address Executor::reserve_output(std::size_t index) {
  Output& output = outputs_[index];
  if (output.reserved) return output.address;
  if (const std::optional<Address> fixed = sink_->fixed_address(index)) {
    output.address = *fixed;
  } else {
    const TensorType& type = plan_.graph->outputs()[index].value.type();
    evaluate_into(type.shape, symbols_, output.shape);
    output.address = sink_->reserve(index, output.shape, bytes_of(type, symbols_));
  }
  output.reserved = true;
  return output.address;
}

}  // namespace kiln
