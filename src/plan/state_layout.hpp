// Which of a model's inputs and outputs are state, and how a plan serves them.
//
// One plan runs with a state and without. Its graph has the model's inputs and outputs first, and then some of its own.
// Two flags among its sizes empty whatever a run does not need.
#pragma once

#include <optional>
#include <vector>

#include "engine_file/model.hpp"
#include "plan/symbols.hpp"

namespace kiln {

/// The input by which a merged decoder chooses between its branches.
inline constexpr std::string_view kCacheFlag = "use_cache_branch";

/// A state that is appended to in place.
struct Cache {
  std::size_t output = 0;  ///< The plan's output that is the whole buffer.
  DType dtype = DType::kFloat32;
  Dim past, length;  ///< Before and after the run.
  Dim given;         ///< A symbol: how much of the past the caller gives, which is all of it or none.
  Dim capacity;      ///< A symbol.
};

/// An input, and the output that feeds it in the next run.
struct StateSlot {
  std::size_t input = 0, output = 0;
  std::optional<int> growing_axis = {};
  /// Other dynamic axes along which the model joins it with new elements, as it does a buffer of samples.
  Ints length_axes = {};
  std::optional<Cache> cache = {};  ///< The plan has one more input for each, in order: the same elements, or none.
};

/// What generation needs of a language model. The plan's last input is a reference::Draw for each row, and its last
/// output the tokens.
struct Decoder {
  std::size_t tokens = 0, logits = 0;
  std::optional<std::size_t> mask = {};  ///< Of the texts' tokens, over the past and the new ones.
};

struct StateLayout {
  std::vector<StateSlot> slots;
  std::optional<Decoder> decoder;
  /// The symbols that differ in each step. The nodes that depend on them run first, so that the rest is bound once.
  SymbolSet step_symbols;
  /// The input that chooses between starting the caches and extending them, if both are done in place.
  std::optional<std::size_t> cache_flag;

  /// 1 in a run whose caller gives the caches' past and takes their present; 0 if a state holds them.
  Dim is_stateless = Dim::symbol("state#absent", 0, 1);
  /// 1 in a run that picks tokens, and so needs only the last position's logits.
  Dim is_sampling = Dim::symbol("state#sampling", 0, 1);

  bool is_state_input(std::size_t index) const;
  bool is_state_output(std::size_t index) const;
  /// Binds the flags, and each capacity to its length.
  void bind(Bindings& symbols, bool stateless, bool sampling) const;
};

/// From the setting `state`, and from the usual names of caches. Refuses a pair that cannot be.
StateLayout find_state(const Model& model);

}  // namespace kiln
