// Applies the user's shapes, ranges, types and pinned values to the inputs that a model declares.
#pragma once

#include <vector>

#include "readers/reader.hpp"

namespace kiln {

/// Its message is fixed, so nothing may be put before it.
inline constexpr std::string_view kInconsistentBatch = "Inconsistent batch size specification.";

struct DeclaredValues {
  std::vector<Value> values;  ///< As the model expects them.
  std::vector<Bindings> preferred_shapes;
};

DeclaredValues declare_inputs(Builder& builder, const std::vector<DeclaredInput>& declared, const Config& config);

}  // namespace kiln
