// What `disable_passes` switches off that is no rewrite of a graph, but a way in which a reader builds it.
#pragma once

#include <string_view>

namespace kiln {

struct ReadingChoice {
  std::string_view name, description;
};

inline constexpr ReadingChoice kCacheAppending{
    "cache_appending", "Has GroupQueryAttention append to its cache, rather than lay it out as ONNX Runtime does"};

}  // namespace kiln
