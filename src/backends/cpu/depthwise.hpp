#pragma once

#include "backends/cpu/product.hpp"

namespace kiln::cpu {

/// Whether the depthwise kernel takes this product: one or two spatial axes, at least a vector of channels, and
/// groups that have as many outputs as inputs and divide a vector.
bool suits_depthwise(const Product& product, const Device& device);

/// A depthwise convolution, perhaps with the convolution before it and the pointwise one after it. Together they run
/// row by row, so that the wide tensors between them never leave the cache.
struct DepthwiseChain {
  std::optional<Product> expand;
  Product depthwise;
  std::optional<Product> project;
};

Step depthwise_step(const std::shared_ptr<Device>& device, DepthwiseChain chain);

}  // namespace kiln::cpu
