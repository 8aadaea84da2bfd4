#include "passes/token_packing.hpp"

#include <algorithm>
#include <cmath>
#include <unordered_map>
#include <utility>

#include "passes/match.hpp"

namespace kiln {
namespace {

/// Rows are kept in multiples of this, so that fewer sets of sizes come up and have to be bound. A GPU's attention
/// relies on it too: each warp then has only kept rows, or none.
constexpr double kKeptTogether = 16;
/// More than a GPU's matrix-vector kernel takes, which a large batch then does not need.
constexpr std::int64_t kFewestRows = 32;

/// The input that the mask is about: the first other one that could be [batch, length, ...]. A model may not need the
/// two to have the same sizes, and its graph then does not say that they do.
Value tokens_input(const Graph& graph, Value mask) {
  const auto may_equal = [](const Dim& a, const Dim& b) { return a == b || (!a.is_constant() && !b.is_constant()); };
  for (const Port& port : graph.inputs()) {
    const Value input = port.value;
    if (input != mask && input.rank() >= 2 && may_equal(input.dim(0), mask.dim(0)) &&
        may_equal(input.dim(1), mask.dim(1))) {
      return input;
    }
  }
  return mask;
}

/// The size of one axis of the mask and of its tokens, and those that the graph's guards tie to these.
Shape equal_sizes(const Graph& graph, Value mask, int axis) {
  Shape equals = {mask.dim(axis), tokens_input(graph, mask).dim(axis)};
  for (std::size_t i = 0; i < equals.size(); ++i) {
    for (const Guard& guard : graph.guards()) {
      if (guard.relation == Relation::kLessEqual || (guard.a != equals[i] && guard.b != equals[i])) continue;
      const Dim& other = guard.a == equals[i] ? guard.b : guard.a;
      if (guard.relation == Relation::kEqualOrOne && other.max() <= 1) continue;
      if (std::ranges::count(equals, other) == 0) equals.push_back(other);
    }
  }
  return equals;
}

/// Moves tokens between [batch * length, ...] and [rows, ...], in the graph that is being built.
class TokenRows {
 public:
  TokenRows(Builder& b, Value is_skipped) : is_padding_(is_skipped) {
    const Dim all = product(is_skipped.shape());
    const Value real = cast(b, unary(b, UnaryFn::kNot, is_padding_), DType::kInt64);
    const Value lengths = reduce(b, ReduceFn::kSum, real, {1}, true);
    const Value total = reduce(b, ReduceFn::kSum, lengths, {0, 1}, false);
    count_ = rows_to_keep(b, total, all);
    const auto sum_before = [&](Value counts, int axis) {
      return b.add(op::Cumulate{.axis = axis, .exclusive = true}, {counts});
    };
    const Value real_before = reshape(b, add(b, sum_before(lengths, 0), sum_before(real, 1)), {all});
    const Value is_padding = reshape(b, is_padding_, {all}), positions = b.add(op::Iota{all});
    slots_ = where(b, is_padding, scalar(b, DType::kInt64, 0), real_before);
    const Value order = where(b, is_padding, add(b, total, sub(b, positions, real_before)), real_before);
    const Value real_first = b.add(op::ScatterND{}, {positions, unsqueeze(b, order, {1}), positions});
    // Rows beyond the real tokens repeat the first, since padding may hold anything. Nothing reads their results.
    const Value taken = where(b, less_than(b, positions, total), positions, scalar(b, DType::kInt64, 0));
    sources_ = narrow(b, gather(b, real_first, taken, 0), 0, 0, count_);
  }

  const Dim& count() const { return count_; }
  /// [batch, length]
  Value is_padding() const { return is_padding_; }
  Value pack(Builder& b, Value tokens) const { return gather(b, tokens, sources_, 0); }
  Value unpack(Builder& b, Value rows) const {
    const Value is_padding = along_axis(b, reshape(b, is_padding_, slots_.shape()), 0, rows.rank());
    return where(b, is_padding, scalar(b, rows.dtype(), 0), gather(b, rows, slots_, 0));
  }

 private:
  /// Counting what is skipped, not what is kept, makes a guess at the count a guess of a nearly full batch.
  static Dim rows_to_keep(Builder& b, Value real_tokens, const Dim& all) {
    const Value rounded = mul(b, divide(b, add(b, real_tokens, kKeptTogether - 1), kKeptTogether), kKeptTogether);
    const Value spare = sub(b, dim_scalar(b, all), maximum(b, rounded, double{kFewestRows}));
    const Dim skipped = b.fresh_symbol("padding", 0);
    b.add_multi(op::ReadDims{.symbols = {skipped}, .counts_skipped_rows = true}, {maximum(b, spare, 0.0)});
    return max(all - skipped, min(all, kFewestRows));
  }

  Value is_padding_, slots_, sources_;
  Dim count_;
};

/// A tensor of tokens is [batch, length, ...] or [batch * length, ...]. Packed, it keeps its rank, and so its ops keep
/// their axes: it is [1, rows, ...] or [rows, ...].
class TokenPacker {
 public:
  TokenPacker(const Graph& graph, Value mask, Skipping skipping)
      : mask_(mask),
        skipping_(skipping),
        batches_(equal_sizes(graph, mask, 0)),
        lengths_(equal_sizes(graph, mask, 1)),
        stays_whole_(masks_for_ranking(graph, mask)) {}

  bool has_packed() const { return !packed_.empty(); }

  Replacement replace(Rewriter& rewriter, const Node& node) {
    if (node.results.size() != 1 || node.inputs.empty()) return {};
    if (node.op.is<op::Attention>()) return replace_with(attention(rewriter, node));
    if (stays_whole_[node.position]) return {};
    const Value old = node.output();
    const std::optional<Op> op = packed_op(node, rewriter);
    if (!op) return {};
    std::vector<Value> operands;
    for (const Value input : node.inputs) {
      const bool is_weights = node.op.is<op::MatMul>() && operands.size() == 1;
      operands.push_back(is_weights         ? rewriter[input]
                         : is_view(node.op) ? packed_.at(input)
                                            : packed_operand(rewriter, input, old));
    }
    Builder& b = rewriter.builder();
    b.set_sources(node.sources);
    return {unpacked(b, old, b.add(*op, operands))};
  }

  void add_outputs(Rewriter& rewriter) const {
    Builder& b = rewriter.builder();
    b.set_sources({});
    for (const Port& port : rewriter.graph().outputs()) {
      Value value = rewriter[port.value];
      if (skipping_ != Skipping::kAnywhere && packed_.contains(port.value)) {
        Shape tokens = value.shape();
        std::fill(tokens.begin() + token_axes(value.shape()), tokens.end(), 1);
        const Value is_padding = reshape(b, padded_positions(b, rewriter[mask_]), tokens);
        value = where(b, is_padding, scalar(b, value.dtype(), 0), value);
      }
      b.output(port.name, value, port.format);
    }
  }

 private:
  /// Notes the packed form of `old`, and gives what stands for it in the nodes that need whole sequences.
  Value unpacked(Builder& b, Value old, Value packed) {
    packed_[old] = packed;
    b.set_sources({});
    const Value rows = reshape(b, packed, with_tokens({rows_->count()}, old.shape(), token_axes(old.shape())));
    return reshape(b, rows_->unpack(b, rows), old.shape());
  }

  /// How many leading axes count tokens: 2, 1, or 0 if they are none.
  int token_axes(const Shape& shape) const {
    for (const Dim& batch : batches_) {
      for (const Dim& length : lengths_) {
        if (shape.size() >= 2 && shape[0] == batch && shape[1] == length) return 2;
        if (!shape.empty() && shape[0] == batch * length) return 1;
      }
    }
    return 0;
  }

  static Shape with_tokens(Shape tokens, const Shape& shape, int axes) {
    tokens.insert(tokens.end(), shape.begin() + axes, shape.end());
    return tokens;
  }

  Shape packed_shape(Rewriter& rewriter, const Shape& shape, int axes) {
    if (!rows_) {
      Builder& b = rewriter.builder();
      b.set_sources({});
      const std::string reason = "the padding_mask needs one entry for each token";
      for (const Dim& batch : batches_) b.require(batch, Relation::kEqual, mask_.dim(0), reason);
      for (const Dim& length : lengths_) b.require(length, Relation::kEqual, mask_.dim(1), reason);
      rows_.emplace(b, skipped_positions(b, rewriter[mask_], skipping_));
    }
    return with_tokens(axes == 2 ? Shape{1, rows_->count()} : Shape{rows_->count()}, shape, axes);
  }

  /// The op that does a node's work on packed tokens, if it should. A MatMul by weights starts a run of such nodes.
  std::optional<Op> packed_op(const Node& node, Rewriter& rewriter) {
    const Op& op = node.op;
    const Value first = node.inputs[0], result = node.output();
    const int axes = token_axes(result.shape());
    if (axes == 0) return std::nullopt;
    const auto is_packed = [&](Value value) { return packed_.contains(value); };
    const auto if_so = [&](bool works_by_token) { return works_by_token ? std::optional(op) : std::nullopt; };
    if (op.is<op::MatMul>()) {
      const bool is_flattened = first.as<op::Reshape>() && token_axes(first.input(0).shape()) == 2;
      return if_so(node.inputs[1].rank() == 2 && result.rank() > axes &&
                   (axes == 2 || is_packed(first) || is_flattened));
    }
    if (is_elementwise(op)) return if_so(std::ranges::any_of(node.inputs, is_packed));
    if (!is_packed(first)) return std::nullopt;
    if (op.is<op::Reshape>()) return op::Reshape{packed_shape(rewriter, result.shape(), axes)};
    if (token_axes(first.shape()) != axes) return std::nullopt;
    if (const auto* norm = op.as<op::Norm>()) return if_so(norm->axes.at(0) >= axes);
    if (const auto* softmax = op.as<op::Softmax>()) return if_so(softmax->axis >= axes);
    if (const auto* reduce = op.as<op::Reduce>()) return if_so(!reduce->axes.empty() && reduce->axes[0] >= axes);
    if (const auto* concat = op.as<op::Concat>()) return if_so(concat->axis >= axes);
    if (const auto* turn = op.as<op::Transpose>()) return if_so(turn->perm[0] == 0 && turn->perm[axes - 1] == axes - 1);
    const auto* slice = op.as<op::Slice>();
    if (slice == nullptr || slice->steps[0] != 1 || slice->steps[axes - 1] != 1) return std::nullopt;
    return op::Slice{slice->starts, packed_shape(rewriter, slice->sizes, axes), slice->steps};
  }

  /// `old`, which broadcasts over the tokens of `result`, for the packed form of that.
  Value packed_operand(Rewriter& rewriter, Value old, Value result) {
    const int axes = token_axes(result.shape()), missing = result.rank() - old.rank();
    if (packed_.contains(old) && token_axes(old.shape()) + missing == axes) return packed_.at(old);
    Shape aligned = old.shape();
    aligned.insert(aligned.begin(), static_cast<std::size_t>(missing), 1);
    const Shape shape = packed_shape(rewriter, aligned, axes);
    if (product(std::span(aligned).first(static_cast<std::size_t>(axes))) == 1) return rewriter[old];
    Value& known = gathered_[old];
    if (known && known.shape() == shape) return known;
    Builder& b = rewriter.builder();
    b.set_sources({});
    const Shape tokens(result.shape().begin(), result.shape().begin() + axes);
    const Value all = expand(b, rewriter[old], with_tokens(tokens, aligned, axes));
    const Value rows = rows_->pack(b, reshape(b, all, with_tokens({product(mask_.shape())}, aligned, axes)));
    return known = reshape(b, rows, shape);
  }

  /// Attention takes whole sequences, with a bias that lets it skip their padding. A GPU's attention_packing matches
  /// this form.
  Value attention(Rewriter& rewriter, const Node& node) {
    const auto is_padded = [&](Value heads) { return packed_.contains(heads) && token_axes(heads.shape()) == 2; };
    const bool hides_queries = is_padded(node.inputs[0]), hides_keys = is_padded(node.inputs[1]);
    if (!hides_queries && !hides_keys) return {};
    Builder& b = rewriter.builder();
    std::vector<Value> operands = rewriter.operands(node);
    operands.resize(4);
    const auto found = std::ranges::find_if(biases_, [&](const Bias& known) {
      return known.given == operands[3] && known.hides_queries == hides_queries && known.hides_keys == hides_keys;
    });
    if (found != biases_.end()) {
      operands[3] = found->made;
    } else {
      b.set_sources({});
      Value bias = operands[3] ? operands[3] : scalar(b, operands[0].dtype(), 0);
      const Value hidden = scalar(b, bias.dtype(), -HUGE_VAL);
      if (hides_keys) bias = where(b, unsqueeze(b, rows_->is_padding(), {1, 2}), hidden, bias);
      if (hides_queries) bias = where(b, unsqueeze(b, rows_->is_padding(), {1, 3}), hidden, bias);
      biases_.push_back({std::exchange(operands[3], bias), hides_queries, hides_keys, bias});
    }
    op::Attention attention = *node.op.as<op::Attention>();
    attention.zero_hidden = attention.padded = true;
    b.set_sources(node.sources);
    const Value result = b.add(attention, operands);
    if (!hides_queries) return result;
    b.set_sources({});
    const Value rows = rows_->pack(b, reshape(b, result, with_tokens({product(mask_.shape())}, result.shape(), 2)));
    return unpacked(b, node.output(), unsqueeze(b, rows, {0}));
  }

  struct Bias {
    Value given;
    bool hides_queries, hides_keys;
    Value made;
  };

  Value mask_;
  Skipping skipping_;
  Shape batches_, lengths_;
  std::vector<bool> stays_whole_;
  std::optional<TokenRows> rows_;
  /// By old value: the results that were computed packed, and the operands that were packed for those.
  std::unordered_map<Value, Value> packed_, gathered_;
  std::vector<Bias> biases_;
};

}  // namespace

std::optional<Graph> pack_tokens(const Graph& graph, std::size_t mask, Skipping skipping, Evaluator evaluator) {
  TokenPacker packer(graph, graph.inputs()[mask].value, skipping);
  Graph packed = rewrite(
      graph, evaluator, [&](Rewriter& rewriter, const Node& node) { return packer.replace(rewriter, node); },
      [&](Rewriter& rewriter) { packer.add_outputs(rewriter); });
  return packer.has_packed() ? std::optional(std::move(packed)) : std::nullopt;
}

}  // namespace kiln
