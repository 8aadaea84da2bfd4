#include "plan/bound_segment.hpp"

#include <algorithm>
#include <utility>

#include "plan/profiler_ranges.hpp"
#include "plan/reported_faults.hpp"
#include "support/format.hpp"

namespace kiln {
namespace {

std::shared_ptr<void> allocate_zeros(std::size_t bytes, const Backend& backend, Queue& queue) {
  std::shared_ptr<void> memory = backend.allocate(aligned_size(bytes + 1));
  const std::vector<std::byte> zeros(std::min<std::size_t>(bytes, 1 << 16));
  auto* start = static_cast<std::byte*>(memory.get());
  queue.copy(start, backend.memory(), zeros.data(), Memory::host(), zeros.size());
  for (std::size_t done = zeros.size(); done < bytes; done *= 2) {
    queue.copy(start + done, backend.memory(), start, backend.memory(), std::min(done, bytes - done));
  }
  return memory;
}

}  // namespace

BoundSegment::BoundSegment(const PlanSegment& segment, const Bindings& symbols, Memory memory)
    : segment_(&segment), memory_(memory) {
  for (const Buffer& buffer : segment.buffers) {
    addresses_.push_back(buffer.constant);
    if (buffer.kind == Buffer::Kind::kImported || buffer.kind == Buffer::Kind::kExported) shared_.push_back({&buffer});
  }
  rebind(symbols);
}

void BoundSegment::rebind(const Bindings& symbols) {
  sequence_.reset();
  moved_ = true;
  workspace_bytes_ = 0;
  layout_ = lay_out_arena(*segment_, symbols);
  for (Shared& shared : shared_) shared.bytes = bytes_of(shared.buffer->value.type(), symbols);
  const Ints numbers = evaluate(segment_->numbers, symbols);
  auto next = segment_->operand_numbers.begin();
  const auto fill = [&](const std::vector<Operand>& operands, std::vector<TensorView>& views, Ints& offsets) {
    views.resize(operands.size());
    offsets.resize(operands.size());
    for (std::size_t i = 0; i < operands.size(); ++i) {
      TensorView& view = views[i];
      view.data = nullptr;
      view.dtype = operands[i].dtype();
      view.memory = memory_;
      for (Ints* values : {&view.shape, &view.strides}) {
        values->resize(operands[i].shape.size());
        for (std::int64_t& value : *values) value = numbers[*next++];
      }
      offsets[i] = numbers[*next++];
    }
  };
  calls_.resize(segment_->steps.size());
  auto call = calls_.begin();
  for (const Step& step : segment_->steps) {
    Arguments& arguments = call->arguments;
    arguments.workspace = nullptr;
    fill(step.inputs, arguments.inputs, arguments.input_offsets);
    fill(step.outputs, arguments.outputs, arguments.output_offsets);
    if (std::ranges::all_of(arguments.outputs, [](const TensorView& view) { return view.size() == 0; })) continue;
    if (step.kernel->is_idle(symbols)) continue;
    call->launch.reset();
    auto launch =
        with_context([&] { return step.nodes[0]->describe(); }, [&] { return step.kernel->bind(arguments, symbols); });
    workspace_bytes_ = std::max(workspace_bytes_, launch->workspace_bytes());
    call->step = &step;
    call++->launch = with_profiler_range(std::move(launch), step);
  }
  calls_.erase(call, calls_.end());
}

void BoundSegment::set_address(const Shared& shared, void* address) {
  moved_ |= std::exchange(addresses_[shared.buffer - segment_->buffers.data()], address) != address;
}

void BoundSegment::place(std::byte* arena, const std::int64_t* skipped_rows) {
  if (std::exchange(arena_, arena) == arena && !moved_) return;
  moved_ = false;
  for (std::size_t i = 0; i < addresses_.size(); ++i) {
    if (segment_->buffers[i].kind == Buffer::Kind::kArena) addresses_[i] = arena + layout_.offsets[i];
  }
  for (Call& call : calls_) {
    auto buffer = segment_->step_buffers[call.step - segment_->steps.data()].begin();
    const auto point = [&](std::vector<TensorView>& views, const Ints& offsets) {
      for (std::size_t i = 0; i < views.size(); ++i) {
        const auto element = static_cast<std::int64_t>(size_of(views[i].dtype));
        views[i].data = static_cast<std::byte*>(addresses_[*buffer++]) + offsets[i] * element;
      }
    };
    point(call.arguments.inputs, call.arguments.input_offsets);
    point(call.arguments.outputs, call.arguments.output_offsets);
    call.arguments.workspace = arena + layout_.bytes;
    call.arguments.skipped_rows = skipped_rows;
  }
}

void BoundSegment::run(Queue& queue) {
  if (!sequence_) {
    listen_for_faults(calls_, queue);
    sequence_ = queue.record(calls_);
  }
  sequence_->run();
}

void BoundSegment::profile(Queue& queue, std::vector<double>& times,
                           const std::function<void(const Call&)>& after_step) {
  const std::size_t first = times.size();
  times.resize(first + segment_->steps.size());
  listen_for_faults(calls_, queue);
  for (Call& call : calls_) {
    const std::unique_ptr<Sequence> alone = queue.record({&call, 1});
    times[first + (call.step - segment_->steps.data())] = queue.time([&] { alone->run(); });
    after_step(call);
  }
}

Trial make_trial(std::span<const PlanSegment* const> segments, const Bindings& symbols, const Backend& backend) {
  Trial trial;
  const std::unique_ptr<Queue> queue = backend.create_queue();
  const auto zeros = [&](std::size_t bytes) {
    return static_cast<std::byte*>(trial.memory.emplace_back(allocate_zeros(bytes, backend, *queue)).get());
  };
  for (const PlanSegment* segment : segments) {
    BoundSegment bound(*segment, symbols, backend.memory());
    for (const BoundSegment::Shared& shared : bound.shared()) bound.set_address(shared, zeros(shared.bytes));
    bound.place(zeros(bound.activation_bytes() + bound.workspace_bytes()));
    std::ranges::move(std::move(bound).release_calls(), std::back_inserter(trial.calls));
  }
  queue->synchronize();
  return trial;
}

}  // namespace kiln
