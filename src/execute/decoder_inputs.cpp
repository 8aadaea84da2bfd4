#include "execute/decoder_inputs.hpp"

#include <algorithm>
#include <utility>

#include "execute/feed.hpp"
#include "ir/named_constants.hpp"
#include "support/format.hpp"
#include "support/hash.hpp"
#include "support/numeric.hpp"

namespace kiln {
namespace {

/// Masks grow with the square of a run's length, and longer runs are no quicker for each token.
constexpr std::int64_t kLongestStep = 1024;

/// The axis that the metadata's "name:axis,..." gives for an input.
std::optional<std::size_t> first_step_axis(const Model& model, const std::string& name, std::size_t rank) {
  const auto list = model.metadata.find("kiln.first_step_inputs");
  if (list == model.metadata.end()) return std::nullopt;
  for (std::size_t axis = 0; axis < rank; ++axis) {
    if (format(",{},", list->second).find(format(",{}:{},", name, axis)) != std::string::npos) return axis;
  }
  return std::nullopt;
}

bool is_group_query_attention(const Node* node) {
  return !node->sources.empty() && std::ranges::all_of(node->sources, [](const SourceNode& source) {
    return source.op.ends_with("GroupQueryAttention");
  });
}

/// A model that sums its mask takes that for the length of each text, which holds only for padding on the right.
bool is_summed(const Graph& graph, Value mask) {
  return std::ranges::any_of(graph.users(mask), [&](const Node* user) {
    const bool passes_on = user->inputs.size() == 1 && (is_elementwise(user->op) || user->op.is<op::Reshape>());
    return user->op.is<op::Reduce>() || is_group_query_attention(user) ||
           (passes_on && is_summed(graph, user->output()));
  });
}

/// Whether each state has a place for each token. Padding would stay in any other, where no mask hides it.
bool keeps_every_position(const Graph& graph, const StateLayout& layout) {
  return std::ranges::all_of(layout.slots, [&](const StateSlot& slot) {
    if (!slot.growing_axis) return false;
    const Dim& after = graph.outputs()[slot.output].value.dim(*slot.growing_axis);
    const Dim& before = graph.inputs()[slot.input].value.dim(*slot.growing_axis);
    return slot.cache || after - before == graph.inputs()[layout.decoder->tokens].value.dim(1);
  });
}

/// The symbols of `sizes`, and those that the graph's guards tie to them.
SymbolSet tied_symbols(const Graph& graph, const Shape& sizes) {
  SymbolSet tied;
  add_symbols(sizes, tied);
  for (std::size_t known = 0; std::exchange(known, tied.size()) != tied.size();) {
    for (const Guard& guard : graph.guards()) {
      if (const Shape sides = {guard.a, guard.b}; mentions(sides, tied)) add_symbols(sides, tied);
    }
  }
  return tied;
}

/// Whether nothing but GroupQueryAttention sees the mask, and nothing else could see the padding: a branch on the
/// length, or positions that the model counts itself.
bool takes_marked_padding(const Graph& graph, Value mask, bool is_given_positions) {
  const auto looks_up_angles = [](const Node* node) {
    return is_group_query_attention(node) && node->op.is<op::Gather>() && is_float(node->output().dtype());
  };
  return is_signed(mask.dtype()) && !graph.users(mask).empty() &&
         std::ranges::all_of(graph.users(mask), is_group_query_attention) &&
         std::ranges::all_of(graph.nodes(), [](const Node* node) { return subgraphs_of(node->op).empty(); }) &&
         (is_given_positions || std::ranges::any_of(graph.nodes(), looks_up_angles));
}

/// The rows of the table in which the model looks its tokens up as they are, if it does.
std::int64_t vocabulary_size(const Graph& graph, Value tokens) {
  std::int64_t size = Dim::kUnbounded;
  for (const Node* user : graph.users(tokens)) {
    const auto* gather = user->op.as<op::Gather>();
    if (gather && user->inputs[1] == tokens) size = std::min(size, user->inputs[0].dim(gather->axis).max());
    if (user->op.is<op::Reshape>()) size = std::min(size, vocabulary_size(graph, user->output()));
  }
  return size;
}

}  // namespace

DecoderInputs::DecoderInputs(const Compiled& compiled, const std::map<std::string, Tensor>& given) {
  const StateLayout& layout = compiled.state;
  const std::vector<Port>& ports = compiled.model.graph->inputs();
  if (layout.slots.empty()) {
    refuse(
        "generate needs a model that keeps state. Export it with its cache, as inputs past_key_values.* and outputs "
        "present.*, or name the pairs in the setting `state`");
  }
  if (!layout.decoder) {
    refuse(
        "generate needs an input 'input_ids' of integers [batch, length], and an output 'logits' of floats [batch, "
        "length, vocabulary]");
  }
  feeds_.resize(ports.size());
  const Value tokens = ports[layout.decoder->tokens].value;
  const std::string prefix = ports[layout.decoder->tokens].name.starts_with("decoder_") ? "decoder_" : "";
  const bool has_length =
      std::ranges::any_of(layout.slots, [](const StateSlot& slot) { return slot.growing_axis.has_value(); });
  const auto assign = [&](const std::string& name, Role role, int rank) {
    const auto index = find_port(ports, name);
    if (!index || ports[*index].value.rank() != rank) return;
    if (!has_length)
      refuse("generate cannot fill '{}', since no state of this model grows. Export it with a cache that does", name);
    feeds_[*index].role = role;
    if (role == Role::kMask) counts_mask_ = is_summed(*compiled.model.graph, ports[*index].value);
  };
  assign(prefix + "attention_mask", Role::kMask, 2);
  assign(prefix + "position_ids", Role::kPositions, 2);
  assign("cache_position", Role::kCachePositions, 1);
  assign(std::string(kCacheFlag), Role::kHasPast, 1);
  if (has(Role::kMask)) {
    const Value mask = ports[std::ranges::find(feeds_, Role::kMask, &Feed::role) - feeds_.begin()].value;
    takes_marked_padding_ = takes_marked_padding(*compiled.model.graph, mask, has(Role::kPositions));
  }
  feeds_[layout.decoder->tokens].role = Role::kTokens;
  for (const StateSlot& slot : layout.slots) feeds_[slot.input].role = Role::kState;

  keeps_every_position_ = keeps_every_position(*compiled.model.graph, layout);

  const SymbolSet batches = given.empty() ? SymbolSet() : tied_symbols(*compiled.model.graph, {tokens.dim(0)});
  std::vector<bool> is_given(ports.size());
  for (const auto& [name, tensor] : given) {
    const auto index = find_port(ports, name);
    if (!index) refuse_port(ports, name, "input");
    Feed& feed = feeds_[*index];
    if (feed.role != Role::kGiven)
      refuse("generate fills the input '{}' itself; leave it out of `inputs`", printable(name));
    feed.given = tensor;
    const Shape& shape = ports[*index].value.shape();
    feed.has_row_for_each_text = !shape.empty() && (shape[0].max() == 1 || mentions(Shape{shape[0]}, batches));
    feed.emptied_axis = first_step_axis(compiled.model, ports[*index].name, tensor.shape().size());
    is_given[*index] = true;
  }
  for (std::size_t i = 0; i < ports.size(); ++i) {
    if (feeds_[i].role != Role::kGiven || is_given[i]) continue;
    refuse("generate cannot fill the input '{}', which is {}; give it in `inputs`", printable(ports[i].name),
           printable(to_string(ports[i].value.type())));
  }
  if (tokens.dim(1).min() > 1) {
    refuse("generate feeds one token at a time, but '{}' is {}. Build the model with a length that may be 1",
           printable(ports[layout.decoder->tokens].name), printable(to_string(tokens.type())));
  }
  batch_ = tokens.dim(0);
  vocabulary_ = vocabulary_size(*compiled.model.graph, tokens);
  longest_input_ = std::max<std::int64_t>(tokens.dim(1).max(), 1);
  longest_part_ = std::min(longest_input_, kLongestStep);
}

std::int64_t DecoderInputs::longest_step(std::int64_t past) const {
  if (!has(Role::kHasPast)) return longest_part_;
  // The branch with a past is traced on one token, and often has no causal mask among several.
  return past == 0 ? longest_input_ : 1;
}

std::optional<std::uint64_t> DecoderInputs::first_step_fingerprint(Queue& queue) const {
  std::optional<std::uint64_t> all;
  for (const Feed& feed : feeds_) {
    if (feed.emptied_axis) all = mix_hash(all.value_or(0), fingerprint_of(host_copy(feed.given.view(), queue)));
  }
  return all;
}

void DecoderInputs::check_token(std::int64_t token) const {
  if (token < 0) refuse("a prompt holds the token {}, which is negative", token);
  if (token >= vocabulary_) refuse("a prompt holds the token {}, but the vocabulary has only {}", token, vocabulary_);
}

bool DecoderInputs::has(Role role) const { return std::ranges::count(feeds_, role, &Feed::role) > 0; }

bool DecoderInputs::can_batch(std::int64_t texts, bool is_padded) const {
  const bool takes_padding = has(Role::kMask) && has(Role::kPositions) && !counts_mask_;
  return texts <= batch_.max() && (!is_padded || (keeps_every_position_ && (takes_padding || takes_marked_padding_)));
}

DecoderInputs DecoderInputs::for_left_padding() const {
  DecoderInputs own = *this;
  own.padding_mark_ = takes_marked_padding_ ? -1 : 0;
  return own;
}

DecoderInputs DecoderInputs::for_texts(std::int64_t first, std::int64_t count, std::int64_t texts) const {
  DecoderInputs own = *this;
  for (Feed& feed : own.feeds_) {
    const Tensor all = feed.given;
    if (!feed.has_row_for_each_text || all.shape().empty() || all.shape()[0] != texts) continue;
    Ints shape = all.shape();
    shape[0] = std::min(count, texts);
    feed.given = {
        all.dtype(), shape, {all.as<std::byte>() + all.bytes() / texts * first, [all](void*) {}}, all.memory()};
  }
  return own;
}

void DecoderInputs::fill(Feed& feed, const TokenStep& step) const {
  if (feed.role == Role::kGiven) {
    feed.view = feed.given.view();
    if (feed.emptied_axis && step.past > 0) feed.view.shape[*feed.emptied_axis] = 0;
    return;
  }
  const std::int64_t texts = std::ssize(step.padding), end = step.past + step.length;
  Ints& numbers = feed.numbers;
  Ints& shape = feed.view.shape;
  numbers.clear();
  switch (feed.role) {
    case Role::kTokens:
      shape = {texts, step.length};
      numbers = step.tokens;
      break;
    case Role::kMask:
      shape = {texts, end};
      numbers.assign(texts * end, 1);
      for (std::int64_t text = 0; text < texts; ++text) {
        for (const std::int64_t at : step.padding[text]) {
          if (at < end) numbers[text * end + at] = padding_mark_;
        }
      }
      break;
    case Role::kPositions:
      shape = {texts, step.length};
      for (const Ints& padding : step.padding) {
        for (std::int64_t at = step.past; at < end; ++at) {
          numbers.push_back(step.dropped + at - (std::ranges::lower_bound(padding, at) - padding.begin()));
        }
      }
      break;
    case Role::kCachePositions:
      shape = {step.length};
      for (std::int64_t at = step.past; at < end; ++at) numbers.push_back(step.dropped + at);
      break;
    default:
      shape = {1};
      numbers = {step.past > 0 ? 1 : 0};
  }
  feed.view.dtype = DType::kInt64;
  feed.view.data = numbers.data();
}

std::span<const TensorView* const> DecoderInputs::fill(const TokenStep& step) {
  views_.clear();
  for (Feed& feed : feeds_) {
    if (feed.role != Role::kState) fill(feed, step);
    views_.push_back(feed.role == Role::kState ? nullptr : &feed.view);
  }
  return views_;
}

}  // namespace kiln
