#pragma once

#include <map>
#include <string>

#include "support/files.hpp"

namespace kiln::tensorflow {

/// A tensor bundle, which is how TensorFlow stores variables: PREFIX.index and its PREFIX.data-* shards.
class Bundle {
 public:
  explicit Bundle(std::string prefix);
  /// Whether a file ends as an index does.
  static bool is_index(std::string_view file);

  /// Refuses a tensor that is missing or fails its checksum.
  Tensor read(const std::string& key);

 private:
  const Bytes& shard(std::int64_t number);

  std::string prefix_;
  std::map<std::string, std::string> entries_;
  std::map<std::int64_t, Bytes> shards_;
  std::int64_t shard_count_ = 1;
};

}  // namespace kiln::tensorflow
