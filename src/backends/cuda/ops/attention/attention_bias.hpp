// How an Attention's kernels come by its bias: they load it, compute it, or know only which keys it hides.
#pragma once

#include "backends/cuda/ops/generator.hpp"

namespace kiln::cuda {

struct BiasUse {
  bool exists = false;
  bool has_spans = false;                ///< See key_spans.cuh.
  std::optional<Dim> scanned_rows = {};  ///< Set if a kernel must find the spans, in each run.
};

/// Defines `bias(batch, head, query, key, Width<N>())`, `span(batch, query)`, and the constants about them.
BiasUse define_bias(Generator& g, const Node& attention);

}  // namespace kiln::cuda
