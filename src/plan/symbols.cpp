#include "plan/symbols.hpp"

#include <algorithm>

#include "ir/dim_terms.hpp"
#include "ir/limits.hpp"
#include "support/format.hpp"

namespace kiln {

void add_symbols(std::span<const Dim> dims, SymbolSet& symbols) {
  for (const Dim& dim : dims) {
    if (dim.is_constant()) continue;
    for (const Term& term : dim.sum()->terms) {
      for (const auto& atom : term.factors) {
        add_symbols(atom->operands, symbols);
        if (atom->kind != AtomKind::kSymbol || symbols.contains(atom->name)) continue;
        symbols.emplace(atom->name, as_atom(dim) ? dim : from_terms({{1, {atom}}}));
      }
    }
  }
}

SymbolSet symbols_of(const Node& node) {
  SymbolSet symbols;
  add_symbols(dims_in(node.op), symbols);
  for (const Node::Result& result : node.results) add_symbols(result.type.shape, symbols);
  return symbols;
}

SymbolSet input_symbols(const Graph& graph) {
  SymbolSet symbols;
  for (const Port& port : graph.inputs()) add_symbols(port.value.shape(), symbols);
  return symbols;
}

bool mentions(std::span<const Dim> dims, const SymbolSet& symbols) {
  SymbolSet own;
  add_symbols(dims, own);
  return std::ranges::any_of(own, [&](const auto& entry) { return symbols.contains(entry.first); });
}

bool mentions(const Node& node, const SymbolSet& symbols) {
  const auto in_shape = [&](Value value) { return mentions(value.shape(), symbols); };
  return mentions(dims_in(node.op), symbols) || std::ranges::any_of(node.inputs, in_shape) ||
         std::ranges::any_of(node.outputs(), in_shape);
}

void bind_symbol(const Dim& symbol, std::int64_t size, Bindings& symbols) {
  if (size < symbol.min()) refuse("a size is {}, but must be at least {}", size, symbol.min());
  if (size > symbol.max()) refuse("a size is {}, but must be at most {}", size, symbol.max());
  symbols.set(symbol.symbol_name(), size);
}

void check_guard(const Guard& guard, const Bindings& symbols) {
  const std::int64_t a = guard.a.evaluate(symbols);
  const std::int64_t b = guard.b.evaluate(symbols);
  if (guard.holds(a, b)) return;
  SymbolSet involved;
  add_symbols(Shape{guard.a, guard.b}, involved);
  std::vector<std::string> sizes;
  for (const auto& [name, symbol] : involved)
    sizes.push_back(format("{} = {}", printable(name), symbol.evaluate(symbols)));
  refuse("the model cannot run with {}: {} ({} against {})", join(sizes), guard.reason, a, b);
}

void evaluate_into(std::span<const Dim> shape, const Bindings& symbols, Ints& sizes) {
  sizes.resize(shape.size());
  for (std::size_t axis = 0; axis < shape.size(); ++axis) sizes[axis] = shape[axis].evaluate(symbols);
}

std::size_t bytes_of(const TensorType& type, const Bindings& symbols) {
  const auto impossible = [&] { return format("no tensor can have the shape {}", to_string(type.shape)); };
  auto bytes = static_cast<std::int64_t>(size_of(type.dtype));
  for (const Dim& dim : type.shape) {
    const std::int64_t size = with_context(impossible, [&] { return dim.evaluate(symbols); });
    if (size < 0 || __builtin_mul_overflow(bytes, size, &bytes) || bytes > kMaxTensorBytes) {
      refuse("no tensor can have the shape {}", to_string(evaluate(type.shape, symbols)));
    }
  }
  return static_cast<std::size_t>(bytes);
}

}  // namespace kiln
