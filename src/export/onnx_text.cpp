#include "export/onnx_text.hpp"

#include <algorithm>
#include <protozero/pbf_writer.hpp>

#include "ir/compose.hpp"
#include "ir/dim_terms.hpp"
#include "readers/onnx/tensors.hpp"
#include "support/format.hpp"
#include "support/numeric.hpp"

// The field numbers are those of onnx.proto.
namespace kiln::onnx {
namespace {

using protozero::pbf_writer;

/// Protocol buffers end at 2 GiB; the rest is room for the nodes.
constexpr std::size_t kMostWeightBytes = std::size_t{2000} << 20;
/// Shapes and axes stay in their subgraph, where shape inference looks for them.
constexpr std::int64_t kFewestSharedElements = 32;

pbf_writer start_attribute(std::string& encoded, const char* name, int kind) {
  pbf_writer writer(encoded);
  writer.add_string(1, name);
  writer.add_int32(20, kind);
  return writer;
}

void write_tensor(pbf_writer writer, const std::string& name, const Tensor& data) {
  for (const std::int64_t size : data.shape()) writer.add_int64(1, size);
  writer.add_int64(2, element_type_code(data.dtype()));
  writer.add_string(8, name);
  if (!is_packed(data.dtype())) return writer.add_bytes(9, data.size() == 0 ? "" : data.as<char>(), data.bytes());
  std::string packed((data.bytes() + 1) / 2, '\0');
  for (std::size_t i = 0; i < data.bytes(); ++i)
    packed[i / 2] |= static_cast<char>((data.as<char>()[i] & 15) << (i % 2 * 4));
  writer.add_bytes(9, packed);
}

}  // namespace

Option::Option(const char* name, std::int64_t value) { start_attribute(encoded, name, 2).add_int64(3, value); }
Option::Option(const char* name, const char* value) { start_attribute(encoded, name, 3).add_string(4, value); }
Option::Option(const char* name, const Ints& values) {
  pbf_writer writer = start_attribute(encoded, name, 7);
  for (const std::int64_t value : values) writer.add_int64(8, value);
}

Option Option::real(const char* name, double value) {
  Option option;
  start_attribute(option.encoded, name, 1).add_float(2, static_cast<float>(value));
  return option;
}

Option Option::graph(const char* name, const std::string& encoded) {
  Option option;
  start_attribute(option.encoded, name, 5).add_message(6, encoded);
  return option;
}

GraphText GraphText::nested() const {
  GraphText inner;
  inner.shared_ = shared_;
  inner.sizes_ = sizes_;
  inner.is_nested_ = true;
  return inner;
}

std::string GraphText::unique(const std::string& hint) {
  std::string name = hint.empty() ? "tensor" : hint;
  for (const std::string base = name; !shared_->taken.emplace(name, 0).second;) {
    name = format("{}_{}", base, ++shared_->taken[base]);
  }
  return name;
}

void GraphText::add(const char* op, Tensors inputs, Tensors outputs, const std::vector<Option>& options) {
  Entry entry{std::move(inputs), std::move(outputs), {}};
  pbf_writer writer(entry.encoded);
  for (const std::string& input : entry.inputs) writer.add_string(1, input);
  for (const std::string& output : entry.outputs) writer.add_string(2, output);
  writer.add_string(3, entry.outputs[0]);
  writer.add_string(4, op);
  for (const Option& option : options) writer.add_message(5, option.encoded);
  nodes_.push_back(std::move(entry));
}

std::string GraphText::node(const char* op, Tensors inputs, const std::vector<Option>& options) {
  const std::string result = unique(format("{}/{}", label_, op));
  add(op, std::move(inputs), {result}, options);
  return result;
}

std::string GraphText::constant(const Tensor& data, const std::string& hint) {
  if (!is_nested_ || data.size() < kFewestSharedElements) return constants_.emplace_back(unique(hint), data).first;
  Constants& weights = shared_->inner_weights;
  const auto same = std::ranges::find_if(weights, [&](const auto& known) { return same_contents(known.second, data); });
  return same != weights.end() ? same->first : weights.emplace_back(unique(hint), data).first;
}

std::string GraphText::number(DType dtype, double value) { return constant(Tensor::from_doubles(dtype, {}, {value})); }

std::string GraphText::list(const Ints& values) {
  return constant(Tensor::from_ints(DType::kInt64, {std::ssize(values)}, values));
}

std::string GraphText::cast(const std::string& x, DType from, DType to) {
  return from == to ? x : node("Cast", {x}, {{"to", element_type_code(to)}});
}

std::string GraphText::quantize_pair(const std::string& x, double step, DType stored) {
  const std::pair form(step, is_fp8(stored) ? stored : DType::kInt8);
  if (const auto known = dequantized_.find(x); known != dequantized_.end() && known->second == form) return x;
  const std::string scale = number(DType::kFloat32, step), zero = number(form.second, 0);
  const std::string bytes = node("QuantizeLinear", {x, scale, zero});
  return dequantized_.emplace(node("DequantizeLinear", {bytes, scale, zero}), form).first->first;
}

bool GraphText::is_transposed(const std::string& x, const Ints& perm) const {
  const auto made = transposes_.find(x);
  return made != transposes_.end() && made->second.second == perm;
}

std::string GraphText::transpose(const std::string& x, const Ints& perm) {
  if (is_transposed(x, inverse_permutation(perm))) return transposes_.at(x).first;
  const std::string result = node("Transpose", {x}, {{"perm", perm}});
  transposes_[result] = {x, perm};
  return result;
}

void GraphText::learn_sizes(const std::string& tensor, const Shape& shape) {
  for (std::int64_t axis = 0; axis < std::ssize(shape); ++axis) {
    if (shape[axis].symbol_name().empty() || sizes_.contains(to_string(shape[axis]))) continue;
    define_size(shape[axis], node("Shape", {tensor}, {{"start", axis}, {"end", axis + 1}}));
  }
}

void GraphText::define_size(const Dim& symbol, const std::string& vector_of_one) {
  sizes_[to_string(symbol)] = vector_of_one;
}

std::string GraphText::size(const Dim& dim) {
  if (dim.is_constant()) return list({dim.value()});
  const std::string key = to_string(dim);
  if (const auto known = sizes_.find(key); known != sizes_.end()) return known->second;
  std::string result;
  const auto combine = [&](std::string& total, const char* op, const std::string& next) {
    total = total.empty() ? next : node(op, {total, next});
  };
  if (const Atom* atom = as_atom(dim)) {
    if (atom->kind == AtomKind::kSymbol) refuse("the size {} cannot be read off any tensor", printable(key));
    if (atom->kind == AtomKind::kScaled) {
      const auto real = [&](int i) { return cast(size(atom->operands[i]), DType::kInt64, DType::kFloat32); };
      const std::string scaled = node("Mul", {real(0), node("Div", {real(1), real(2)})});
      return sizes_[key] = cast(scaled, DType::kFloat32, DType::kInt64);
    }
    for (const Dim& operand : atom->operands) {
      const std::string next = size(operand);
      if (result.empty() || atom->kind == AtomKind::kMin || atom->kind == AtomKind::kMax) {
        combine(result, atom->kind == AtomKind::kMin ? "Min" : "Max", next);
      } else if (atom->kind == AtomKind::kFloorDiv) {  // Div alone would round towards zero.
        result = node("Div", {node("Sub", {result, node("Mod", {result, next})}), next});
      } else {
        result = node("Where", {node("Equal", {result, size(1)}), next, result});
      }
    }
    return sizes_[key] = result;
  }
  for (const Term& term : terms_of(dim)) {
    std::string part = term.coefficient == 1 && !term.factors.empty() ? "" : size(term.coefficient);
    for (const auto& factor : term.factors) combine(part, "Mul", size(from_terms({{1, {factor}}})));
    combine(result, "Add", part);
  }
  return sizes_[key] = result;
}

std::string GraphText::sizes(const Shape& shape) {
  if (is_static(shape)) return list(static_sizes(shape));
  Tensors parts;
  for (const Dim& dim : shape) parts.push_back(size(dim));
  return parts.size() == 1 ? parts[0] : node("Concat", parts, {{"axis", Ints::value_type{0}}});
}

std::string GraphText::finish(const std::vector<NamedType>& inputs, const std::vector<NamedType>& outputs) {
  std::set<std::string>& used = shared_->used;
  for (const NamedType& output : outputs) used.insert(output.name);
  for (auto entry = nodes_.rbegin(); entry != nodes_.rend(); ++entry) {
    if (std::any_of(entry->outputs.begin(), entry->outputs.end(),
                    [&](const auto& name) { return used.contains(name); })) {
      used.insert(entry->inputs.begin(), entry->inputs.end());
    } else {
      entry->encoded.clear();
    }
  }
  std::string encoded;
  pbf_writer writer(encoded);
  for (const Entry& entry : nodes_) {
    if (!entry.encoded.empty()) writer.add_message(1, entry.encoded);
  }
  writer.add_string(2, unique("graph"));
  if (!is_nested_) constants_.insert(constants_.end(), shared_->inner_weights.begin(), shared_->inner_weights.end());
  for (const auto& [name, data] : constants_) {
    if (!used.contains(name)) continue;
    if (encoded.size() + data.bytes() > kMostWeightBytes) refuse("the weights do not fit the 2 GiB of one ONNX file");
    write_tensor(pbf_writer(writer, 5), name, data);
  }
  for (const NamedType& input : inputs) writer.add_message(11, encode_value_info(input.name, input.type));
  for (const NamedType& output : outputs) {
    writer.add_message(12, output.has_fixed_rank ? encode_value_info(output.name, output.type)
                                                 : encode_value_info(output.name, output.type.dtype, std::nullopt));
  }
  return encoded;
}

std::string encode_model(const std::string& graph, int opset, const std::map<std::string, std::string>& metadata) {
  std::string encoded;
  pbf_writer writer(encoded);
  writer.add_int64(1, kWrittenIrVersion + std::clamp(opset - 22, 0, 3));  // Opsets 23 to 25 each came with a new one.
  writer.add_string(2, "tensorkiln");
  writer.add_message(7, graph);
  pbf_writer(writer, 8).add_int64(2, opset);
  for (const auto& [key, value] : metadata) {
    pbf_writer entry(writer, 14);
    entry.add_string(1, key);
    entry.add_string(2, value);
  }
  return encoded;
}

}  // namespace kiln::onnx
