// Binding the symbols of a graph to the sizes of a run.
#pragma once

#include <functional>
#include <map>
#include <span>
#include <string>

#include "ir/graph.hpp"

namespace kiln {

using SymbolSet = std::map<std::string, Dim, std::less<>>;

void add_symbols(std::span<const Dim> dims, SymbolSet& symbols);
/// Those in a node's attributes, subgraphs and results.
SymbolSet symbols_of(const Node& node);
SymbolSet input_symbols(const Graph& graph);
bool mentions(std::span<const Dim> dims, const SymbolSet& symbols);
/// In its attributes, operands or results.
bool mentions(const Node& node, const SymbolSet& symbols);

/// Refuses a size outside the symbol's range.
void bind_symbol(const Dim& symbol, std::int64_t size, Bindings& symbols);
void check_guard(const Guard& guard, const Bindings& symbols);

/// Evaluates without allocating, once `sizes` has had this rank.
void evaluate_into(std::span<const Dim> shape, const Bindings& symbols, Ints& sizes);
std::size_t bytes_of(const TensorType& type, const Bindings& symbols);

}  // namespace kiln
