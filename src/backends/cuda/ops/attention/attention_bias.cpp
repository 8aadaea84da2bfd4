#include "backends/cuda/ops/attention/attention_bias.hpp"

#include <algorithm>
#include <cmath>

#include "backends/cuda/jit/codegen.hpp"
#include "backends/cuda/ops/attention/bias_place.hpp"
#include "backends/cuda/ops/attention/constant_masks.hpp"
#include "support/format.hpp"

namespace kiln::cuda {
namespace {

/// With fewer keys, the kernel that finds a mask's spans costs more than it saves.
constexpr std::int64_t kFewestScannedKeys = 256;

constexpr std::size_t kKeyAxis = 3;
constexpr std::string_view kCoordinates[] = {"batch", "head", "query", "key"};
constexpr std::string_view kParameters = "u32 batch, u32 head, u32 query, u32 key",
                           kArguments = "batch, head, query, key";

/// How many neighbouring keys, up to `limit`, have their elements side by side.
int keys_in_a_row(const BiasPlace& place, int limit) {
  bool is_dense = false;
  for (const Digit& digit : place.digits) {
    const bool is_lowest = digit.axis == kKeyAxis && digit.below == 1 && digit.stride == 1;
    is_dense = is_dense || is_lowest;
    limit = width_dividing(is_lowest ? digit.size : digit.stride, limit);
  }
  return is_dense ? width_dividing(place.window.offset, limit) : 1;
}

/// How many share one element.
int keys_alike(const BiasPlace& place, int limit) {
  for (const Digit& digit : place.digits) {
    if (digit.axis == kKeyAxis) limit = width_dividing(digit.below, limit);
  }
  return limit;
}

/// Writes members that give the elements for `width` neighbouring keys.
class BiasReaders {
 public:
  BiasReaders(Generator& g, Shape scores, int width) : g_(g), scores_(std::move(scores)), width_(width) {}

  bool is_computed(const BiasPlace& place) const {
    return g_.region().has(place.window.buffer.node(), DevicePass::kBiasFusion);
  }

  /// The body of `bias`.
  std::string body(const BiasPlace& place) {
    if (is_computed(place)) {
      return format("    Vec<Bias, {}> all;\n    {}({}, all.at);\n    return all;\n", width_, reader(place),
                    kArguments);
    }
    return format("    constexpr int j = 0;\n    return load_raw<{}>({} + {});\n", width_, g_.input(place.window),
                  offset(place));
  }

 private:
  /// For key `key + j`.
  std::string offset(const BiasPlace& place) {
    std::string rows = "0", keys = "0";
    for (const Digit& digit : place.digits) {
      std::string term(digit.axis == kKeyAxis ? "(key + j)" : kCoordinates[digit.axis]);
      if (digit.below != 1) term += " / " + g_.size(digit.below);
      if (digit.below * digit.size != scores_[digit.axis]) term += " % " + g_.size(digit.size);
      (digit.axis == kKeyAxis ? keys : rows) += format(" + {} * {}", term, g_.size(digit.stride));
    }
    return format("int({}) + int({})", rows, keys);
  }

  std::string load(const BiasPlace& place) {
    const int row = keys_in_a_row(place, width_), alike = keys_alike(place, width_);
    return format(R"(    UNROLL for (int j = 0; j < {0}; j += {1}) load<{2}>({3} + {4}, y + j);
    UNROLL for (int j = 0; j < {0}; ++j) y[j] = y[j - j % {5}];
)",
                  width_, std::max(row, alike), row, g_.input(place.window), offset(place), alike);
  }

  std::string read_operand(const BiasPlace& place, std::size_t index) {
    return format("    {0} x{1}[{2}];\n    {3}({4}, x{1});\n", device_type(compute_type(place.window.dtype())), index,
                  width_, reader(place), kArguments);
  }

  std::string gather(const Node& node, const BiasPlace& data, const BiasPlace& indices) {
    const int axis = node.op.as<op::GatherElements>()->axis;
    const Operand window = strided(node.inputs[0]);
    const std::string read = read_operand(indices, 0);
    return format(R"({0}    UNROLL for (int j = 0; j < {1}; ++j) {{
      int at = {2};
      const bool found = advance(at, x0[j], {3}, {4});
      faults.note(!found, Fault::kIndex);
      y[j] = 0;
      if ({3} > 0) load<1>({5} + at, y + j);
    }}
)",
                  read, width_, offset(data), g_.size(window.shape[axis]), g_.size(window.strides[axis]),
                  g_.input(window));
  }

  std::string compute(const BiasPlace& place) {
    const Node& node = place.window.buffer.node();
    g_.take_over(node);
    const std::vector<BiasPlace> operands = operand_places(place).value();
    if (node.op.is<op::GatherElements>()) return gather(node, operands[0], operands[1]);
    std::string body;
    std::vector<DType> types;
    for (const BiasPlace& operand : operands) {
      body += read_operand(operand, types.size());
      types.push_back(operand.window.dtype());
    }
    const std::string call = g_.call_program(elementwise_work(node)[0].program, types);
    const std::string rounding = g_.device().config().strict_types ? g_.round_result(node, width_) : "";
    return format("{}    UNROLL for (int j = 0; j < {}; ++j) {}{}", body, width_, call, rounding);
  }

  std::string reader(const BiasPlace& place) {
    const std::string body = is_computed(place) ? compute(place) : load(place);
    std::string name = format("bias{}_{}", width_, count_++);
    g_.config().append(format("  DEV void {}({}, {}* y) const {{\n{}  }}\n", name, kParameters,
                              device_type(compute_type(place.window.dtype())), body));
    return name;
  }

  Generator& g_;
  Shape scores_;
  int width_, count_ = 0;
};

void define_bias_member(Generator& g, int width, std::string_view body) {
  g.config().append(format("  DEV Vec<Bias, {0}> bias({1}, Width<{0}>) const {{\n{2}  }}\n", width, kParameters, body));
}

void define_spans(Generator& g, const Shape& rows, std::string_view address) {
  g.define_size("mask_rows", product(rows));
  g.define_size("mask_queries", rows[1]);
  g.config().function("span(int batch, int query)",
                      format("reinterpret_cast<const KeySpan*>({}) + (batch * {} + query * {})", address,
                             g.size(rows[0] == 1 ? Dim(0) : rows[1]), rows[1] == 1 ? 0 : 1));
}

/// The mask itself then never reaches the GPU.
void define_constant_mask(Generator& g, const Operand& mask, Tensor spans) {
  const std::size_t bytes = spans.bytes();
  define_spans(g, mask_rows(mask),
               g.own_weights(g.device().upload(bytes, [spans = std::move(spans)] { return spans; })));
  const int width = width_dividing(mask.shape[kKeyAxis], 4);
  g.config().type("Bias", DType::kFloat32);
  g.config().constant("kBiasWidth", width);
  define_bias_member(g, width,
                     format(R"(    const KeySpan seen = *span(batch, query);
    Vec<f32, {0}> all;
    UNROLL for (int j = 0; j < {0}; ++j) all.at[j] = int(key) + j >= seen.first && int(key) + j < seen.end ? 0 : -infinity();
    return all;
)",
                            width));
}

void define_read_bias(Generator& g, const BiasPlace& place, const Shape& scores) {
  const bool is_computed = g.region().has(place.window.buffer.node(), DevicePass::kBiasFusion);
  const int limit = width_dividing(scores[kKeyAxis], 4), widest = is_computed ? limit : keys_in_a_row(place, limit);
  g.config().type("Bias", is_computed ? compute_type(place.window.dtype()) : place.window.dtype());
  g.config().constant("kBiasWidth", widest);
  // The pipeline's lanes hold pairs.
  for (int width = widest; width >= std::min(widest, 2); width /= 2) {
    define_bias_member(g, width, BiasReaders(g, scores, width).body(place));
  }
}

/// Of packed sequences, whose bias is one number for each key. A tile of keys may start before the first.
void define_bias_in_spans(Generator& g, Value bias, Value spans) {
  define_spans(g, {1, spans.dim(0)}, g.input(dense(spans)));
  g.config().type("Bias", DType::kFloat32);
  g.config().constant("kBiasWidth", 1);
  g.config().function("key_bias(int key)", format("f32(widen({}[key]))", g.input(dense(bias))));
  define_bias_member(g, 1, R"(    const KeySpan seen = *span(batch, query);
    const f32 given = key_bias(max(int(key), 0));
    return {int(key) >= seen.first && int(key) < seen.end ? given : -infinity()};
)");
}

}  // namespace

BiasUse define_bias(Generator& g, const Node& attention) {
  const op::Attention& settings = *attention.op.as<op::Attention>();
  BiasUse use{.exists = attention.inputs.size() > (settings.cached ? 4 : 3)};
  bool is_read = false;
  if (settings.has_spans()) {
    define_bias_in_spans(g, attention.inputs[3], attention.inputs[4]);
    g.define_size("longest_span", settings.longest_span);
    use.has_spans = is_read = true;
  } else if (use.exists) {
    const Shape scores = scores_shape(attention);
    const BiasPlace place = place_of_bias(attention);
    // What differs from head to head is hardly ever a mask.
    const bool may_be_mask = !settings.cached && (scores[1] == 1 || place.window.strides[1] == 0) &&
                             place.window.dtype() != DType::kFloat64 && product(scores) != 0;
    const auto is_long = [&](const Bindings& symbols) {
      return scores[kKeyAxis].evaluate(symbols) >= kFewestScannedKeys;
    };
    if (std::optional<Tensor> spans = may_be_mask ? constant_spans(attention) : std::nullopt) {
      define_constant_mask(g, place.window, std::move(*spans));
      use.has_spans = true;
    } else {
      define_read_bias(g, place, scores);
      is_read = true;
      use.has_spans = may_be_mask && is_long(g.lowering().shapes.front());
      if (use.has_spans) {
        use.scanned_rows = product(mask_rows(place.window));
        define_spans(g, mask_rows(place.window), "workspace");
        const double hiding = hiding_bias(attention);
        g.config().function("hiding_bias()", std::isinf(hiding) ? "-infinity()" : format("f32({:e})", hiding));
      }
    }
  } else {
    g.config().type("Bias", DType::kFloat32);
    g.config().constant("kBiasWidth", 1);
  }
  if (use.has_spans) g.include("ops/attention/key_spans.cuh");
  g.config().constant("kHasBias", use.exists);
  g.config().constant("kReadsBias", is_read);
  g.config().constant("kHasSpans", use.has_spans);
  g.config().constant("kPacked", settings.has_spans());
  return use;
}

}  // namespace kiln::cuda
