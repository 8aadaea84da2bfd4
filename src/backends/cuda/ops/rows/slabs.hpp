// The two kernels of slab.cuh, which a Norm of few, long rows may take.
#pragma once

#include "backends/cuda/ops/generator.hpp"

namespace kiln::cuda {

/// As team.cuh and row.cuh name them. With no `across` it is slab.cuh, in blocks of `team` threads: `cluster` of them
/// on each SM, whose threads each have `keep` loads under way.
struct TeamVariant {
  std::int64_t team = 1, across = 1, cluster = 1, keep = 0;

  bool takes_slabs() const { return across == 0; }
  KILN_ATTRIBUTES(team, across, cluster, keep)
};

struct SlabLayout {
  Dim images, pixels;
  std::int64_t groups = 1, group_channels = 1, sm_count = 1;
  int width = 1;

  /// Nothing if the node has no such form, or its rows are short at every shape that is tuned.
  static std::optional<SlabLayout> of(const Generator& g, const Node& norm);

  /// After the kernel's `write`.
  void define(Generator& g) const;
  /// Adds its own to those of the other kernel.
  void add_variants(std::vector<TeamVariant>& variants, const Bindings& symbols) const;
  LaunchPlan plan(const TeamVariant& variant, const Bindings& symbols) const;

 private:
  std::int64_t columns() const { return groups * group_channels / width; }
  bool is_worth_timing(const Bindings& symbols) const;
};

}  // namespace kiln::cuda
