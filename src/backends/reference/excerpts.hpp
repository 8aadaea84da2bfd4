// A few elements of a graph's values, at the cost of those alone.
#pragma once

#include <functional>
#include <optional>

#include "backends/operand.hpp"

namespace kiln::reference {

/// Elements are named by their row-major offsets, and come as a vector.
class Excerpts {
 public:
  /// Gives the elements of a value that is not to be computed, and nothing for any other.
  using Source = std::function<std::optional<Tensor>(Value, const Ints& offsets)>;
  /// May change elements before they are used.
  using Filter = std::function<void(Value, const Ints& offsets, Tensor& elements)>;

  /// Throws once it has read or made about `budget` elements.
  Excerpts(const Bindings& symbols, Source source, std::int64_t budget, Filter filter = {})
      : symbols_(symbols), source_(std::move(source)), filter_(std::move(filter)), budget_(budget) {}

  Tensor elements(Value value, const Ints& offsets);
  /// By their row-major indices in the window.
  Tensor elements(const Operand& window, const Ints& indices);

 private:
  Tensor unfiltered(Value value, const Ints& offsets);
  Tensor of_elementwise(const Node& node, const Ints& offsets);
  Tensor of_concat(const Node& node, const Ints& offsets);
  Tensor of_box(Value value, const Ints& offsets);
  void spend(std::int64_t elements);

  const Bindings& symbols_;
  Source source_;
  Filter filter_;
  std::int64_t budget_;
};

/// Where the elements with these row-major indices lie in a view that starts at `first`.
Ints offsets_in(const Ints& shape, const Ints& strides, std::int64_t first, const Ints& indices);
/// The elements of a host tensor at these offsets.
Tensor take(const Tensor& tensor, const Ints& offsets);

}  // namespace kiln::reference
