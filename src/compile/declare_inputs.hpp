// Applies the user's shapes, ranges, types and pinned values to the inputs that a model declares.
#pragma once

#include <vector>

#include "compile/namesakes.hpp"
#include "readers/reader.hpp"

namespace kiln {

/// Its message is fixed, so nothing may be put before it.
inline constexpr std::string_view kInconsistentBatch = "Inconsistent batch size specification.";

struct DeclaredValues {
  std::vector<Value> values;  ///< As the model expects them.
  std::vector<Bindings> preferred_shapes;
  Namesakes namesakes;
};

/// An axis that repeats an earlier one's name has a symbol of its own, unless `ties` gives it another.
DeclaredValues declare_inputs(Builder& builder, const std::vector<DeclaredInput>& declared, const Config& config,
                              const std::map<std::string, std::string>& ties);

}  // namespace kiln
