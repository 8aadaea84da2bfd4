// The part of an engine file that describes the rest.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "engine_file/model.hpp"

namespace kiln {

constexpr std::int64_t kBlobAlignment = 64;

struct Manifest {
  std::string cbor;
  /// Tensors and compiled code, each at its offset in the data, in order.
  std::vector<std::pair<std::size_t, std::string_view>> blobs;
  std::size_t data_bytes = 0;
};

struct EngineContents {
  Model model;
  SavedKernels kernels;
};

using BlobSource = std::function<Bytes(std::size_t offset, std::size_t size)>;

Manifest write_manifest(const Model& model, const SavedKernels& kernels);
/// Trusts nothing: the graph goes through a Builder again.
EngineContents read_manifest(std::string_view cbor, const BlobSource& data);

}  // namespace kiln
