// Inputs for a model when there is no data. An input that indexes a table gets ids from across that table.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "ir/builder.hpp"
#include "precision/precision.hpp"

namespace kiln {

struct ValueRange {
  double low = 0, high = 1;
};

/// One of many ways to fill a model's inputs.
struct Draw {
  enum class Ids {
    kAsInText,  ///< Low ids, which tokenisers give to frequent and special tokens, come most often.
    kEachOnce,  ///< Successive rounds go through the whole table.
    kSmallest,  ///< 0 and 1, for a model that adds to its ids.
  };

  std::int64_t round = 0;
  ValueRange floats = {};  ///< Of the float inputs of which the settings say nothing.
  Ids ids = Ids::kEachOnce;
};

class MadeUpInputs {
 public:
  MadeUpInputs(const Graph& graph, const Config& config);

  Tensor make(std::size_t input, const Ints& shape, const Draw& draw) const;
  Feed feed(const Bindings& sizes, const Draw& draw) const;
  /// Whether `Draw::floats` has any effect.
  bool has_free_floats() const;
  /// How many ids of `Ids::kEachOnce` read every row of an input's tables; 0 if it indexes none.
  std::int64_t ids_to_cover(std::size_t input) const;

 private:
  struct Known {
    TensorType type;
    std::optional<ValueRange> range;
    std::int64_t table_rows = 0;
    Ints column_rows = {};
  };
  std::vector<Known> inputs_;
};

/// By node: whether it is, holds or follows a custom op. Made-up inputs need not suit the user's own code.
std::vector<bool> needs_custom_op(const Graph& graph);

/// A loop's `limit`, cut to a few iterations unless a shape relies on it: made-up inputs may keep a loop from ending.
Value shortened_limit(Builder& b, const op::Loop& loop, Value limit);

/// About how many multiplications a node takes at these sizes. Those of a subgraph are included.
double work_of(const Node& node, const Bindings& sizes);
double work_of(const Graph& graph, const Bindings& sizes);

}  // namespace kiln
