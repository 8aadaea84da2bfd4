#include "plan/plan.hpp"

#include <algorithm>
#include <unordered_map>

#include "backends/fuser.hpp"
#include "backends/skipped_rows.hpp"
#include "plan/bound_segment.hpp"
#include "plan/custom_ops.hpp"
#include "plan/partition.hpp"
#include "plan/shared_constants.hpp"
#include "plan/tuning_shapes.hpp"
#include "support/format.hpp"

namespace kiln {
namespace {

class Planner {
 public:
  Planner(std::shared_ptr<const Graph> graph, const PlanContext& context, SymbolSet known, SymbolSet step_symbols = {})
      : context_(context),
        plan_(std::make_unique<Plan>()),
        known_(std::move(known)),
        step_symbols_(std::move(step_symbols)) {
    plan_->graph = std::move(graph);
    context_.release = [shared = std::make_shared<const SharedConstants>(this->graph()),
                        release = context.release](const Tensor& tensor) {
      if (!shared->contains(tensor)) release(tensor);
    };
    known_.merge(input_symbols(this->graph()));
    const bool is_on_gpu = !context.devices[Place::kDevice].memory().is_host();
    if (is_on_gpu && is_enabled(DevicePass::kRowSkipping, context.devices.options().config))
      skipped_rows_ = skipped_rows_of(this->graph());
    needed_.resize(this->graph().value_count());
    written_ = needed_later_ = needed_;
  }

  std::unique_ptr<Plan> run() && {
    const std::vector<NodeGroup> groups = partition(graph(), known_, step_symbols_, context_.devices);
    plan_->segments.resize(groups.size());
    for (const Port& port : graph().outputs()) need_across(dense(port.value).buffer);
    for (std::size_t i = groups.size(); i-- > 0;) lower_group(groups[i], plan_->segments[i]);
    std::erase_if(plan_->segments, [](const PlanSegment& segment) { return !segment.sizing && segment.steps.empty(); });

    place_constants(Place::kDevice);
    if (context_.devices.has_fallback()) place_constants(Place::kFallback);
    for (const Guard& guard : graph().guards()) waiting_guards_.push_back(&guard);
    plan_->input_guards = take_checkable_guards();
    for (PlanSegment& segment : plan_->segments) {
      if (segment.sizing) plan_sizing(segment);
    }
    if (skipped_rows_) leave_count_on_device();
    if (!waiting_guards_.empty()) fail("nothing decides the sizes in: {}", waiting_guards_[0]->reason);
    finish(Place::kDevice);
    if (context_.devices.has_fallback()) finish(Place::kFallback);
    return std::move(plan_);
  }

 private:
  const Graph& graph() const { return *plan_->graph; }
  void need_across(Value buffer) { needed_[buffer.id()] = needed_later_[buffer.id()] = true; }

  Lowering lowering() const {
    return {graph(), context_.shapes, [this](Value value) -> bool { return needed_[value.id()]; }, context_.release,
            skipped_rows_};
  }

  void lower_group(const NodeGroup& group, PlanSegment& segment) {
    segment.place = group.place;
    segment.reason = group.reason;
    if (decides_sizes(group.nodes[0]->op)) {
      segment.sizing = group.nodes[0];
      const Node& node = *segment.sizing;
      for (std::size_t i = 0; i < node.inputs.size(); ++i) {
        // The host works out a condition or a trip count that follows from sizes, with no wait for the device.
        const bool is_on_host = i == 0 && !subgraphs_of(node.op).empty() && node.inputs[0].as<op::Dims>() != nullptr;
        if (!is_on_host) need_across(dense(node.inputs[i]).buffer);
      }
      return;
    }
    if (group.place == Place::kFallback) context_.devices.add_fallback();
    fuse_and_lower(group, segment);
    const BackendOptions& options = context_.devices.options();
    if (is_enabled(DevicePass::kConcatAliasing, options.config)) {
      const auto is_read_elsewhere = [&](Value value) -> bool { return needed_later_[value.id()]; };
      segment.aliases = alias_concat_parts(
          segment.steps, {context_.devices[group.place], lowering(), options.reporter, is_read_elsewhere});
    }
    assign_buffers(segment);
  }

  void fuse_and_lower(const NodeGroup& group, PlanSegment& segment) {
    Backend& backend = context_.devices[group.place];
    const BackendOptions& options = context_.devices.options();
    const Lowering lowering = this->lowering();
    Fuser fuser(backend, options, lowering, [&](const Node& node) {
      return std::ranges::binary_search(group.nodes, node.position, {}, &Node::position);
    });
    const auto is_wanted = [&](Value result) { return needed_[result.id()] && !written_[result.id()]; };
    for (std::size_t i = group.nodes.size(); i-- > 0;) {
      const Node& node = *group.nodes[i];
      if (std::ranges::none_of(node.outputs(), is_wanted)) continue;
      options.reporter.progress("planning", 1 - static_cast<double>(i) / static_cast<double>(group.nodes.size()));
      with_context([&] { return node.describe(); },
                   [&] {
                     Region region = fuser.form_region(node);
                     std::vector<Step> steps = backend.lower(region, lowering);
                     prepend(std::move(region), std::move(steps), segment);
                   });
    }
    std::ranges::reverse(segment.steps);
  }

  /// To a segment whose steps are still last first.
  void prepend(Region region, std::vector<Step> steps, PlanSegment& segment) {
    for (const Step& step : steps) {
      for (const Operand& input : step.inputs) needed_[input.buffer.id()] = true;
      for (const Operand& output : step.outputs) written_[output.buffer.id()] = true;
    }
    // A member that no kernel took is needed, and so gets steps of its own.
    region.drop_if([&](const Region::Member& member) {
      return std::ranges::none_of(steps, [&](const Step& step) { return std::ranges::count(step.nodes, member.node); });
    });
    segment.regions.push_back(std::move(region));
    std::move(steps.rbegin(), steps.rend(), std::back_inserter(segment.steps));
  }

  void assign_buffers(PlanSegment& segment) {
    std::unordered_map<Value, std::size_t> indices;
    std::unordered_map<Dim, std::uint32_t> numbers;
    SymbolSet symbols;
    for (const Step& step : segment.steps) {
      const std::size_t at = segment.step_buffers.size();
      std::vector<std::size_t>& used = segment.step_buffers.emplace_back();
      const auto use = [&](const Operand& operand, bool writes) {
        const auto [entry, is_new] = indices.emplace(operand.buffer, segment.buffers.size());
        if (is_new) segment.buffers.push_back(make_buffer(operand.buffer, writes, at));
        if (writes && segment.buffers[entry->second].kind == Buffer::Kind::kImported) {
          fail("the kernel of {} would write a tensor after it is read", step.nodes[0]->describe());
        }
        segment.buffers[entry->second].last_step = at;
        used.push_back(entry->second);
        add_symbols(operand.buffer.shape(), symbols);
        for (const Shape& dims : {operand.shape, operand.strides, Shape{operand.offset}}) {
          for (const Dim& dim : dims) {
            const auto [number, is_first] = numbers.emplace(dim, segment.numbers.size());
            if (is_first) segment.numbers.push_back(dim);
            segment.operand_numbers.push_back(number->second);
          }
        }
      };
      for (const Operand& input : step.inputs) use(input, false);
      for (const Operand& output : step.outputs) use(output, true);
      for (const Node* node : step.nodes) symbols.merge(symbols_of(*node));
    }
    add_symbols(segment.numbers, symbols);
    for (const auto& [name, symbol] : symbols) segment.symbols.push_back(symbol);
  }

  Buffer make_buffer(Value value, bool written_here, std::size_t step) {
    if (written_here) return {value, needed_later_[value.id()] ? Buffer::Kind::kExported : Buffer::Kind::kArena, step};
    if (value.constant()) return {value, Buffer::Kind::kConstant, step};
    need_across(value);
    return {value, Buffer::Kind::kImported, step};
  }

  std::vector<Buffer*> constant_buffers(Place place) {
    std::vector<Buffer*> buffers;
    for (PlanSegment& segment : plan_->segments) {
      for (Buffer& buffer : segment.buffers) {
        if (segment.place == place && buffer.kind == Buffer::Kind::kConstant) buffers.push_back(&buffer);
      }
    }
    return buffers;
  }

  /// The constants that a GPU reads outside any step.
  std::vector<Value> loose_constants() const {
    std::vector<Value> values;
    if (context_.devices[Place::kDevice].memory().is_host()) return values;
    const auto add = [&](Value value) {
      if (const Value buffer = dense(value).buffer; buffer.constant()) values.push_back(buffer);
    };
    for (const Port& port : graph().outputs()) add(port.value);
    for (const PlanSegment& segment : plan_->segments) {
      if (segment.sizing && (segment.sizing->op.is<op::Opaque>() || !subgraphs_of(segment.sizing->op).empty())) {
        std::ranges::for_each(segment.sizing->inputs, add);
      }
    }
    return values;
  }

  // Those that are copied share one block, since a GPU would round each up to whole pages.
  void place_constants(Place place) {
    const Backend& backend = context_.devices[place];
    const std::vector<Buffer*> buffers = constant_buffers(place);
    std::unordered_map<Value, void*> addresses;
    std::vector<Value> copied;
    std::size_t copied_bytes = 0, in_place_bytes = 0;
    const std::vector<Value> loose = place == Place::kDevice ? loose_constants() : std::vector<Value>();
    std::vector<Value> constants = loose;
    for (const Buffer* buffer : buffers) constants.push_back(buffer->value);
    for (const Value value : constants) {
      const Tensor& data = *value.constant();
      if (!addresses.emplace(value, data.data()).second) continue;
      // Small ones lie together, aligned as any other buffer is.
      const bool is_large = data.bytes() > 64 << 10;
      if (is_large && backend.memory().is_host() && is_aligned(data.data(), backend.alignment())) {
        in_place_bytes += data.bytes();
      } else {
        copied.push_back(value);
        copied_bytes += aligned_size(data.bytes() + 1);
      }
    }
    if (place == Place::kDevice) plan_->constant_bytes = in_place_bytes + backend.footprint({&copied_bytes, 1});
    if (!copied.empty()) {
      const std::shared_ptr<void> block = backend.allocate(copied_bytes);
      const std::unique_ptr<Queue> queue = context_.devices[Place::kDevice].create_queue();
      auto* next = static_cast<std::byte*>(block.get());
      std::vector<WeightBlock>& owned = place == Place::kDevice ? plan_->uploads : plan_->host_copies;
      for (const Value value : copied) {
        const Tensor& data = *value.constant();
        owned.push_back({{block, addresses[value] = next}, data.bytes()});
        queue->copy(next, backend.memory(), data.data(), Memory::host(), data.bytes());
        if (std::ranges::count(loose, value) == 0) context_.release(data);
        next += aligned_size(data.bytes() + 1);
      }
      queue->synchronize();
    }
    for (Buffer* buffer : buffers) buffer->constant = addresses[buffer->value];
    for (const Value value : loose) plan_->uploaded[value] = addresses[value];
  }

  std::vector<const Guard*> take_checkable_guards() {
    std::vector<const Guard*> taken;
    std::erase_if(waiting_guards_, [&](const Guard* guard) {
      SymbolSet symbols;
      add_symbols(Shape{guard->a, guard->b}, symbols);
      const bool checkable =
          std::ranges::all_of(symbols, [&](const auto& entry) { return known_.contains(entry.first); });
      if (checkable) taken.push_back(guard);
      return checkable;
    });
    return taken;
  }

  std::unique_ptr<Plan> plan_subgraph(std::shared_ptr<const Graph> subgraph, std::size_t index) const {
    const bool is_prepared = !context_.branch_shapes.empty();
    const std::vector<Bindings> shapes =
        is_prepared ? context_.branch_shapes[index] : shapes_for_subgraph(*subgraph, context_.shapes);
    if (!is_prepared) subgraph = prepare_for_device(std::move(subgraph), context_.devices);
    const PlanContext inner{context_.devices, shapes, context_.custom_ops, context_.release};
    return Planner(std::move(subgraph), inner, known_, is_prepared && index == 0 ? step_symbols_ : SymbolSet()).run();
  }

  void plan_sizing(PlanSegment& segment) {
    const Node& node = *segment.sizing;
    for (auto& subgraph : subgraphs_of(node.op)) {
      segment.subplans.push_back(plan_subgraph(std::move(subgraph), segment.subplans.size()));
    }
    if (node.op.is<op::Opaque>()) {
      const bool on_gpu = !context_.devices[Place::kDevice].memory().is_host();
      const ChosenKernel chosen = make_custom_kernel(node, context_.custom_ops, on_gpu);
      segment.custom_kernel = chosen.kernel;
      segment.in_framework = chosen.is_framework;
      if (chosen.is_framework) segment.reason = format("{} is excluded, or not supported", node.describe());
      if (on_gpu && !chosen.is_cuda) {
        if (context_.devices.options().config.fallback == "none") {
          refuse("{} has no CUDA kernel, and `fallback` is none", node.describe());
        }
        context_.devices.add_fallback();
        segment.place = Place::kFallback;
      }
    }
    if (const auto* read = node.op.as<op::ReadDims>()) add_symbols(read->symbols, segment.found_symbols);
    for (const Value result : node.outputs()) add_symbols(result.shape(), segment.found_symbols);
    std::erase_if(segment.found_symbols, [&](const auto& entry) { return known_.contains(entry.first); });
    known_.insert(segment.found_symbols.begin(), segment.found_symbols.end());
    segment.guards = take_checkable_guards();
  }

  /// Spares each run the wait for the count of skipped rows, if all that lacks them is made by kernels that read it.
  void leave_count_on_device() {
    const auto lacks_rows = [&](const Operand& operand) {
      return depends_on_symbol(operand.buffer.shape(), *skipped_rows_);
    };
    PlanSegment* counting = nullptr;
    for (PlanSegment& segment : plan_->segments) {
      if (segment.found_symbols.contains(skipped_rows_->symbol_name())) counting = &segment;
      for (const Step& step : segment.steps) {
        if (step.kernel->skips_rows() || std::ranges::none_of(step.outputs, lacks_rows)) continue;
        return context_.devices.options().reporter.debug(
            format("row_skipping: the kernel of {} needs the host to count the tokens", step.nodes[0]->describe()));
      }
    }
    // A kernel reads the count while the one before it may still run.
    const Value count = dense(counting->sizing->inputs[0]).buffer;
    const std::vector<Step>& before = std::prev(counting)->steps;
    if (before.empty() || std::ranges::count(before.back().outputs, count, &Operand::buffer) > 0) return;
    counting->stays_on_device = true;
    counting->reason = "the count of real tokens, which the kernels read with no wait for the host";
  }

  void finish(Place place) {
    std::vector<const PlanSegment*> segments;
    std::vector<Step*> steps;
    for (PlanSegment& segment : plan_->segments) {
      if (segment.place != place || segment.sizing) continue;
      segments.push_back(&segment);
      for (Step& step : segment.steps) steps.push_back(&step);
    }
    if (steps.empty() && place != Place::kDevice) return;
    Backend& backend = context_.devices[place];
    backend.finish(steps, lowering(), [&](const Bindings& symbols) { return make_trial(segments, symbols, backend); });
  }

  PlanContext context_;
  std::unique_ptr<Plan> plan_;
  SymbolSet known_, step_symbols_;
  std::optional<Dim> skipped_rows_;
  /// By value. A buffer is needed later if anything outside its own segment reads it.
  std::vector<bool> needed_, needed_later_, written_;
  std::vector<const Guard*> waiting_guards_;
};

}  // namespace

std::unique_ptr<Plan> make_plan(std::shared_ptr<const Graph> graph, const StateLayout& state,
                                const PlanContext& context) {
  SymbolSet known;
  add_symbols(Shape{state.is_stateless, state.is_sampling}, known);
  for (const StateSlot& slot : state.slots) {
    if (slot.cache) add_symbols({&slot.cache->capacity, 1}, known);
  }
  return Planner(std::move(graph), context, std::move(known), state.step_symbols).run();
}

}  // namespace kiln
