#include "plan/aliasing.hpp"

#include <algorithm>
#include <unordered_map>

#include "backends/fuser.hpp"

namespace kiln {
namespace {

bool is_one_copy(const Step& step) {
  return step.nodes[0]->op.is<op::Concat>() && step.nodes.size() == 1 && step.inputs.size() == 1 &&
         step.inputs[0].shape == step.outputs[0].shape;
}

/// The copies that a step does for a Concat, if it does nothing else.
std::vector<ElementwiseWork> copies_of(const Step& step) {
  const Node& node = *step.nodes[0];
  if (!node.op.is<op::Concat>() || step.nodes.size() > 1) return {};
  const Operand& output = step.outputs[0];
  if (is_one_copy(step)) return {{Program::cast(output.dtype(), output.dtype()), step.inputs, output}};
  return output.is_whole() ? concat_copies(node) : std::vector<ElementwiseWork>();
}

/// Whether a window has whole rows of its buffer, or the same part of each.
bool keeps_to_rows(const Operand& window) {
  const Dim& columns = window.buffer.dim(-1);
  if (window.shape.empty() || !window.has_dense_rows() || columns == 0 ||
      !provably_less_equal(window.offset + window.shape.back(), columns)) {
    return false;
  }
  return std::all_of(window.strides.begin(), window.strides.end() - 1,
                     [&](const Dim& stride) { return exact_div(stride, columns).has_value(); });
}

/// `window` once its buffer lies at `place`, if strides can express that.
std::optional<Operand> moved(Operand window, const Operand& place) {
  const Shape& all = window.buffer.shape();
  if (!place.is_dense()) {
    if (!keeps_to_rows(window)) return std::nullopt;
    const bool has_every_row =
        window.strides == dense_strides(all) && std::equal(all.begin(), all.end() - 1, window.shape.begin());
    if (has_every_row) {
      window.strides = place.strides;
    } else if (const std::optional<Operand> rows = as_matrix(place)) {
      for (Dim& stride : std::span(window.strides).first(window.strides.size() - 1)) {
        stride = floor_div(stride, all.back()) * rows->strides[0];
      }
    } else {
      return std::nullopt;
    }
  }
  window.offset = window.offset + place.offset;
  window.buffer = place.buffer;
  return window;
}

class Aliaser {
 public:
  Aliaser(std::vector<Step>& steps, const AliasingContext& context) : steps_(steps), context_(context) {
    for (Step& step : steps) {
      for (Operand& input : step.inputs) {
        if (uses_.contains(input.buffer)) uses_[input.buffer].push_back({&step, &input});
      }
      for (Operand& output : step.outputs) uses_[output.buffer].push_back({&step, &output});
    }
  }

  std::vector<Alias> run() && {
    // From the last step back, so that an inner Concat has found its place before its own parts move in.
    for (std::size_t i = steps_.size(); i-- > 0;) spare_copies(steps_[i]);
    for (Step* step : stale_) {
      if (step->kernel) *step = context_.backend.lower_copy(*step->nodes[0], copies_of(*step)[0], context_.lowering);
    }
    for (const auto& [writer, concat] : credits_) writer->nodes.push_back(concat);
    std::erase_if(steps_, [](const Step& step) { return step.kernel == nullptr; });
    return std::move(aliases_);
  }

 private:
  struct Use {
    Step* step;
    Operand* operand;
  };

  void spare_copies(Step& step) {
    const Node& concat = *step.nodes[0];
    const auto decline = [&](const ElementwiseWork& copy, Objection why) {
      report_decline(context_.reporter, DevicePass::kConcatAliasing, copy.inputs[0].buffer.node(), concat, why);
    };
    std::vector<ElementwiseWork> moving, staying;
    const std::vector<ElementwiseWork> copies = copies_of(step);
    for (const ElementwiseWork& copy : copies) {
      const Objection why = objection_to_moving(copy, copies, step);
      if (!why.empty()) decline(copy, why);
      (why.empty() ? moving : staying).push_back(copy);
    }
    if (staying.size() > 1) {
      for (const ElementwiseWork& copy : moving) decline(copy, "one kernel that copies would become several");
    }
    if (moving.empty() || staying.size() > 1) return;
    for (const ElementwiseWork& copy : moving) move(copy, step);
    // What now holds other steps' results stays where it is, and so does what a new step reads.
    uses_.erase(step.outputs[0].buffer);
    for (const ElementwiseWork& copy : staying) uses_.erase(copy.inputs[0].buffer);
    if (staying.empty()) {
      step.kernel = nullptr;
    } else {
      step = context_.backend.lower_copy(concat, staying[0], context_.lowering);
    }
  }

  Objection objection_to_moving(const ElementwiseWork& copy, std::span<const ElementwiseWork> all,
                                const Step& copier) const {
    const Value part = copy.inputs[0].buffer;
    if (!copy.inputs[0].is_whole()) return "the Concat takes a view of its result";
    if (!uses_.contains(part)) return "its result already has a place";
    if (context_.is_read_elsewhere(part)) return "its result is an output, or another segment reads it";
    const auto reads_part = [&](const ElementwiseWork& other) { return other.inputs[0].buffer == part; };
    if (std::ranges::count_if(all, reads_part) > 1) return "the Concat takes its result twice";
    const auto can_follow = [&](const Use& use) {
      return use.step == &copier || ((is_one_copy(*use.step) || use.step->kernel->follows_buffer_to(copy.output)) &&
                                     moved(*use.operand, copy.output));
    };
    return std::ranges::all_of(uses_.at(part), can_follow) ? "" : "a kernel cannot take its result with those strides";
  }

  void move(const ElementwiseWork& copy, const Step& copier) {
    const Value part = copy.inputs[0].buffer;
    const std::vector<Use> uses = std::move(uses_.extract(part).mapped());
    for (const Use& use : uses) {
      if (use.step == &copier) continue;
      *use.operand = moved(*use.operand, copy.output).value();
      if (use.step->kernel && !use.step->kernel->follows_buffer_to(copy.output)) stale_.push_back(use.step);
    }
    credits_.emplace_back(uses[0].step, copier.nodes[0]);
    aliases_.push_back({part, copy.output});
  }

  std::vector<Step>& steps_;
  const AliasingContext& context_;
  /// Of the buffers that these steps write, and that may still move. The writer is first.
  std::unordered_map<Value, std::vector<Use>> uses_;
  /// The steps that now do a part of a Concat's work.
  std::vector<std::pair<Step*, const Node*>> credits_;
  /// Copies for other Concats, whose kernels were made for operands that have since moved.
  std::vector<Step*> stale_;
  std::vector<Alias> aliases_;
};

}  // namespace

std::vector<Alias> alias_concat_parts(std::vector<Step>& steps, const AliasingContext& context) {
  return Aliaser(steps, context).run();
}

}  // namespace kiln
