#include "precision/explicit_quantization.hpp"

#include <algorithm>
#include <cmath>
#include <unordered_map>

#include "precision/integer_ops.hpp"
#include "precision/layer_rules.hpp"
#include "support/format.hpp"

namespace kiln {
namespace {

/// A float value of the old graph as 8-bit integers in the new one.
struct IntegerForm {
  Value stored;
  Encoding encoding;
};

/// real = (values - zeros) * scales, with one entry of `zeros` and `scales` for each output channel.
struct IntegerWeights {
  Value values, scales;
  Ints zeros;
};

/// The per-tensor encoding of a Quantize or Dequantize.
std::optional<Encoding> encoding_of(const Node& node) {
  const Tensor *scale = node.inputs[1].constant(), *zero = node.inputs[2].constant();
  if (!scale || !zero || scale->size() != 1 || zero->size() != 1) return std::nullopt;
  if (!is_8bit(zero->dtype()) || scale->dtype() != DType::kFloat32) return std::nullopt;
  if (node.inputs[0].shape() != node.output().shape()) return std::nullopt;
  const double step = scale->to_doubles()[0];
  if (!(step > 0) || !std::isnormal(static_cast<float>(step))) return std::nullopt;
  return Encoding{zero->dtype(), {step}, zero->to_ints()[0]};
}

class ExplicitLowering {
 public:
  ExplicitLowering(const Graph& graph, const Config& config, const Reporter& reporter)
      : graph_(graph),
        config_(config),
        reporter_(reporter),
        forms_(graph.value_count()),
        after_integers_(graph.value_count()) {}

  Replacement operator()(Rewriter& rewriter, const Node& node) {
    if (node.results.size() != 1 || node.inputs.empty()) return {};
    Builder& b = rewriter.builder();
    const std::size_t id = node.output().id();
    after_integers_[id] =
        std::any_of(node.inputs.begin(), node.inputs.end(), [&](Value v) { return after_integers_[v.id()]; });
    if (const auto done = biased_.find(&node); done != biased_.end()) return {done->second};
    if (node.op.is<op::Dequantize>() || node.op.is<op::Quantize>()) {
      const auto encoding = encoding_of(node);
      if (!encoding || node.inputs[0].constant()) return {};
      if (node.op.is<op::Quantize>() && !after_integers_[id] && !forms_[node.inputs[0].id()].stored) return {};
      b.pin(rewriter[node.inputs[1]]);
      if (node.op.is<op::Quantize>()) return {stored_as(rewriter, node.inputs[0], *encoding)};
      forms_[id] = {rewriter[node.inputs[0]], *encoding};
      return {dequantized(b, forms_[id].stored, *encoding)};
    }
    if (works_on_integers(node.op)) {
      const Encoding& encoding = forms_[node.inputs[0].id()].encoding;
      std::vector<Value> operands;
      for (const Value input : node.inputs) {
        if (!forms_[input.id()].stored || forms_[input.id()].encoding != encoding) return {};
        operands.push_back(forms_[input.id()].stored);
      }
      forms_[id] = {b.add(node.op, operands), encoding};
      return {dequantized(b, forms_[id].stored, encoding)};
    }
    return replace_with(has_integer_form(node) ? integer_layer(rewriter, node) : Value{});
  }

 private:
  Value stored_as(Rewriter& rewriter, Value old, const Encoding& encoding) {
    const IntegerForm& form = forms_[old.id()];
    if (form.stored && form.encoding == encoding) return form.stored;
    if (form.stored || !works_on_integers(old.node().op) || !graph_.only_user(old)) {
      return quantized(rewriter.builder(), rewriter[old], encoding);
    }
    // Quantising the parts instead lets that work join their producers' epilogues.
    std::vector<Value> parts;
    for (const Value part : old.node().inputs) parts.push_back(stored_as(rewriter, part, encoding));
    rewriter.builder().set_sources(old.node().sources);
    const Value result = rewriter.builder().add(old.node().op, parts);
    rewriter.builder().set_sources({});
    return result;
  }

  /// Reads weights that are a Dequantize of constants, perhaps behind views, with parameters by output channel.
  static std::optional<IntegerWeights> integer_weights(Rewriter& rewriter, const Node& product) {
    std::vector<const Op*> views;
    Value source = product.inputs[1];
    for (; is_view(source.node().op); source = source.input(0)) views.insert(views.begin(), &source.node().op);
    if (!source.as<op::Dequantize>() || !is_8bit(source.input(0).dtype())) return std::nullopt;
    Builder& b = rewriter.builder();
    std::vector<Value> parts = rewriter.operands(source.node());
    for (std::size_t i = 0; i < parts.size(); ++i) {
      if (!parts[i].constant() || !is_static(source.shape())) return std::nullopt;
      if (i > 0 && parts[i].constant()->size() == 1) {
        parts[i] = b.fold(op::Expand{{product.output().dim(-1)}}, {fold_reshape(b, parts[i], {})})[0];
        continue;
      }
      if (parts[i].shape() != source.shape()) parts[i] = b.fold(op::Expand{source.shape()}, {parts[i]})[0];
      for (const Op* view : views) parts[i] = b.fold(*view, {parts[i]})[0];
      if (i == 0) continue;
      const Value least = per_output_channel(b, ReduceFn::kMin, product, parts[i]);
      parts[i] = per_output_channel(b, ReduceFn::kMax, product, parts[i]);
      if (least.constant()->to_doubles() != parts[i].constant()->to_doubles()) return std::nullopt;
    }
    IntegerWeights weights{parts[0], parts[1], parts[2].constant()->to_ints()};
    if (weights.values.dtype() == DType::kUInt8) {
      const Value shifted = b.fold(op::Binary{BinaryFn::kXor}, {weights.values, scalar(b, DType::kUInt8, 128)})[0];
      weights.values = fold_cast(b, shifted, DType::kInt8);
      for (std::int64_t& zero : weights.zeros) zero -= 128;
    }
    return weights;
  }

  Value integer_layer(Rewriter& rewriter, const Node& node) {
    const IntegerForm& x = forms_[node.inputs[0].id()];
    if (!x.stored || assigned_precision(node, config_).value_or(Precision::kInt8) != Precision::kInt8) return {};
    const auto weights = integer_weights(rewriter, node);
    if (!weights) {
      reporter_.debug(format("{} stays in floats: its weights are not 8-bit by output channel", node.describe()));
      return {};
    }
    Builder& b = rewriter.builder();
    const std::int64_t zero = x.encoding.zero;
    const auto fold = [&](BinaryFn fn, Value p, Value q) { return b.fold(op::Binary{fn}, {p, q})[0]; };
    const Value scale = fold(BinaryFn::kMul, weights->scales, float_literal(b, x.encoding.scales));
    const Value bias = bias_of(graph_, node);
    Value offset = bias ? fold_reshape(b, copy_constant(b, bias), {product(bias.shape())}) : Value{};
    offset = without_zero_point(b, node, weights->values, zero, scale, offset);
    Value surplus;
    if (std::any_of(weights->zeros.begin(), weights->zeros.end(), [](std::int64_t z) { return z != 0; })) {
      // The weights' zero point multiplies the sum of each window, which is a product with ones.
      Ints shape = weights->values.constant()->shape();
      const std::int64_t depth = element_count(shape) / shape[output_axis(node)];
      if (!node.op.is<op::Conv>() || node.op.as<op::Conv>()->groups == 1) shape[output_axis(node)] = 1;
      const Value ones = b.literal(Tensor::from_ints(DType::kInt8, shape, {1}));
      const Value windows = sub(b, integer_sums(b, node, x.stored, zero, ones), static_cast<double>(depth * zero));
      surplus =
          mul(b, windows, b.literal(Tensor::from_ints(DType::kInt32, {std::ssize(weights->zeros)}, weights->zeros)));
    }
    const Value sums = integer_sums(b, node, x.stored, zero, weights->values);
    if (bias) rewriter.absorb(*graph_.only_user(node.output()));
    const Value result = rescaled(b, surplus ? sub(b, sums, surplus) : sums, scale, offset);
    after_integers_[node.output().id()] = true;
    if (!bias) return result;
    biased_[graph_.only_user(node.output())] = result;
    return {};
  }

  const Graph& graph_;
  const Config& config_;
  const Reporter& reporter_;
  std::vector<IntegerForm> forms_;
  /// Past an integer product, multiplying by a reciprocal is as good as the division that a Quantize stands for.
  std::vector<bool> after_integers_;
  /// The results of bias Adds that a layer has taken over.
  std::unordered_map<const Node*, Value> biased_;
};

}  // namespace

bool is_quantized(const Graph& graph) {
  return std::any_of(graph.nodes().begin(), graph.nodes().end(), [](const Node* node) {
    return node->op.is<op::Dequantize>() || (is_product(node->op) && is_8bit(node->inputs[0].dtype()));
  });
}

Graph lower_explicit_quantization(const Graph& graph, const Config& config, const PassContext& context) {
  return transform_with_subgraphs(graph, context.evaluator, [&](const Graph& part) {
    return rewrite(part, context.evaluator, ExplicitLowering(part, config, context.reporter));
  });
}

}  // namespace kiln
