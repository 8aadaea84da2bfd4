// Printing, equality and hashing of ops, all derived from their lists of attributes.
#include <bit>

#include "ir/graph.hpp"
#include "ir/reflection.hpp"
#include "support/format.hpp"
#include "support/hash.hpp"
#include "support/numeric.hpp"

namespace kiln {
namespace {

/// An op's attributes, flattened. Two ops are equal if these are.
struct FlatAttributes {
  std::vector<std::uint64_t> words;
  Shape dims;
  std::vector<Tensor> literals;
  std::string text;

  template <class T>
  void add(const T& value) {
    if constexpr (HasAttributes<T>) {
      for_each_attribute(value, [&](std::string_view, const auto& attribute) { add(attribute); });
    } else if constexpr (std::is_same_v<T, double>) {
      words.push_back(std::bit_cast<std::uint64_t>(value));
    } else {
      words.push_back(static_cast<std::uint64_t>(value));
    }
  }
  template <class T>
  void add(const std::vector<T>& values) {
    add(values.size());
    for (const T& value : values) add(value);
  }
  template <class T>
  void add(const std::shared_ptr<const T>& identity) {
    add(reinterpret_cast<std::uintptr_t>(identity.get()));
  }
  void add(const Dim& dim) { dims.push_back(dim); }
  void add(const std::string& value) {
    add(value.size());
    text += value;
  }
  void add(const op::Constant& constant) {
    add(constant.recipe);
    if (!constant.recipe) literals.push_back(constant.data);
  }
};

FlatAttributes flatten_attributes(const Op& op) {
  FlatAttributes flat;
  op.visit([&](const auto& attributes) { flat.add(attributes); });
  return flat;
}

struct AttributePrinter {
  template <class T>
  std::string operator()(const T& value) const {
    if constexpr (requires { to_string(value); } && !std::is_arithmetic_v<T> && !requires { Op(value); }) {
      return std::string(to_string(value));
    } else if constexpr (HasAttributes<T>) {
      std::vector<std::string> parts;
      for_each_attribute(value,
                         [&](std::string_view name, const auto& attribute) { add(parts, name, (*this)(attribute)); });
      return parts.empty() ? "" : format("{{{}}}", join(parts));
    } else {
      return format("{}", value);
    }
  }
  template <class T>
  std::string operator()(const std::vector<T>& values) const {
    std::vector<std::string> parts;
    for (const T& value : values) parts.push_back((*this)(value));
    return format("[{}]", join(parts));
  }
  std::string operator()(const std::string& text) const { return printable(text.substr(0, 64)); }
  std::string operator()(const Tensor& data) const {
    if (data.size() > 8) return "";
    return is_float(data.dtype()) ? (*this)(data.to_doubles()) : (*this)(data.to_ints());
  }
  std::string operator()(const std::shared_ptr<const Recipe>& recipe) const {
    return !recipe ? "" : recipe->op ? "folded" : printable(recipe->param);
  }
  std::string operator()(const std::shared_ptr<const Graph>& graph) const {
    return format("{{\n{}}}", to_string(*graph));
  }

  static void add(std::vector<std::string>& parts, std::string_view name, const std::string& text) {
    if (!text.empty()) parts.push_back(format("{}={}", name, text));
  }
};

}  // namespace

bool Op::operator==(const Op& other) const {
  if (kind_ != other.kind_) return false;
  if (attributes_ == other.attributes_) return true;
  const FlatAttributes a = flatten_attributes(*this), b = flatten_attributes(other);
  return a.words == b.words && a.dims == b.dims && a.text == b.text &&
         std::equal(a.literals.begin(), a.literals.end(), b.literals.begin(), b.literals.end(), same_contents);
}

std::size_t Op::hash() const {
  const FlatAttributes flat = flatten_attributes(*this);
  std::uint64_t hash = checksum(flat.text, static_cast<std::uint64_t>(kind_));
  for (const std::uint64_t word : flat.words) hash = mix_hash(hash, word);
  for (const Dim& dim : flat.dims) hash = mix_hash(hash, dim.hash());
  for (const Tensor& data : flat.literals) {
    hash = checksum({data.as<const char>(), std::min<std::size_t>(data.bytes(), 4096)}, hash);
  }
  return hash;
}

std::string to_string(const Op& op) { return std::string(op.name()) + op.visit(AttributePrinter{}); }

Shape dims_in(const Op& op) {
  Shape dims = flatten_attributes(op).dims;
  for (const auto& graph : subgraphs_of(op)) {
    for (const Node* node : graph->nodes()) {
      for (const Dim& dim : dims_in(node->op)) dims.push_back(dim);
    }
    for (const Guard& guard : graph->guards()) dims.insert(dims.end(), {guard.a, guard.b});
  }
  return dims;
}

}  // namespace kiln
