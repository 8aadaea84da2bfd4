// A generated kernel's template, and its variants.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "backends/cuda/device.hpp"
#include "ir/reflection.hpp"

namespace kiln::cuda {

/// How one variant runs at one set of shapes.
struct LaunchPlan {
  /// The template is compiled for each, with its position as kPhase. Their number depends on the variant alone.
  std::vector<LaunchShape> phases;
  std::size_t workspace_bytes = 0;
};

/// An input that a kernel reads by TMA, in boxes whose last axis has 128 bytes.
struct MappedInput {
  std::size_t slot = 0;
  Ints box;
};

/// One of the kernels of a variant.
struct Phase {
  std::string name;                    ///< Of its template, as a family's.
  std::string members = {};            ///< What it adds to the config.
  std::vector<MappedInput> maps = {};  ///< The template's `run` takes these as its second argument.
};

/// A variant is a struct of integers, which KILN_ATTRIBUTES lists. Its `tile_m` becomes the config's kTileM.
template <class Variant>
struct KernelFamily {
  /// Of a header below ops/, without ".cuh". "rows/top_k" defines the template TopK, and its kernels are named top_k.
  std::string name;
  /// The variants worth timing, the likeliest first. Called only while lowering.
  std::function<std::vector<Variant>(const Bindings&)> candidates;
  std::function<LaunchPlan(const Variant&, const Bindings&)> plan;
  /// Needed only where a launch does not run the family's own template.
  std::function<std::vector<Phase>(const Variant&)> phases = {};
};

/// A family whose variants are lists of their fields' values.
struct AnyKernelFamily : KernelFamily<Ints> {
  std::vector<std::string> fields;
};

template <class Variant>
AnyKernelFamily erase_variant_type(KernelFamily<Variant> family) {
  AnyKernelFamily erased{{std::move(family.name)}};
  const Variant example{};
  for_each_attribute(example, [&](std::string_view name, std::int64_t) { erased.fields.emplace_back(name); });
  erased.candidates = [candidates = std::move(family.candidates)](const Bindings& symbols) {
    std::vector<Ints> lists;
    for (const Variant& variant : candidates(symbols)) {
      Ints& values = lists.emplace_back();
      for_each_attribute(variant, [&](std::string_view, std::int64_t value) { values.push_back(value); });
    }
    return lists;
  };
  const auto typed = [](const Ints& values) {
    Variant variant;
    auto value = values.begin();
    for_each_attribute(variant, [&](std::string_view, std::int64_t& field) { field = *value++; });
    return variant;
  };
  erased.plan = [typed, plan = std::move(family.plan)](const Ints& values, const Bindings& symbols) {
    return plan(typed(values), symbols);
  };
  if (family.phases) {
    erased.phases = [typed, phases = std::move(family.phases)](const Ints& values) { return phases(typed(values)); };
  }
  return erased;
}

/// The variant of a kernel that has only a size of block.
struct BlockSize {
  std::int64_t threads = 0;

  KILN_ATTRIBUTES(threads)
};

/// A family of one variant.
inline KernelFamily<BlockSize> untuned_family(std::string name, std::int64_t threads,
                                              std::function<LaunchPlan(std::int64_t threads, const Bindings&)> plan) {
  return {std::move(name), [threads](const Bindings&) { return std::vector<BlockSize>{{threads}}; },
          [plan = std::move(plan)](const BlockSize& block, const Bindings& symbols) {
            return plan(block.threads, symbols);
          }};
}

}  // namespace kiln::cuda
