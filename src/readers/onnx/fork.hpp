// A tensor's rank is fixed in the core, but in ONNX it may follow from a size: a Squeeze without axes, or the If that
// PyTorch writes for each squeeze of a dynamic axis. The nodes from there on are then read once for each answer.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <unordered_map>

#include "readers/onnx/scope.hpp"

namespace kiln::onnx {

/// Reads both sides in step. If a node refuses one side's operands, only the other side stays, behind a guard. If the
/// ranks come to agree again, the nodes so far become the branches of an If.
class Fork {
 public:
  Fork(Scope& scope, const Scope::Schedule& schedule, std::size_t start, Undecided open);

  /// Returns the position at which the scope goes on.
  std::size_t run() &&;

 private:
  struct Side {
    Scope scope;
    std::size_t position;
  };

  /// Brings both sides to the next position that they share. False if one was dropped instead.
  bool advance();
  /// The results of the nodes read so far that are still needed.
  Names live_names() const;
  bool has_converged(const Names& live);
  /// Gives outputs of different ranks the higher one, and notes the axes that a run must leave out.
  bool pad_outputs(std::array<Items, 2>& results);
  std::size_t merge(const Names& live, std::array<Items, 2> results);
  void keep_only(bool side, const std::string& reason);
  /// For when both sides are sound, but cannot both be kept.
  void keep_the_usual_side(std::string_view cause);

  Scope& scope_;
  const Scope::Schedule& schedule_;
  std::size_t start_;
  Undecided open_;
  std::unordered_map<std::string_view, std::size_t> last_reads_;
  std::optional<Branches> branches_;
  std::vector<Side> sides_;  ///< By the condition's value.
};

}  // namespace kiln::onnx
