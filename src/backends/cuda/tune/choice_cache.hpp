#pragma once

#include <optional>
#include <string>

#include "backends/cuda/jit/library.hpp"

namespace kiln::cuda {

/// The names of the winners so far, by key: those in the engine, and those that earlier builds timed.
class ChoiceCache {
 public:
  explicit ChoiceCache(Library& library);

  /// The optimization level, or 0 where nothing can be timed.
  int level() const { return level_; }
  std::optional<std::string> find(const std::string& key) const;
  void keep(const std::string& key, const std::string& name, bool was_timed) const;

 private:
  std::string file_name(const std::string& key) const;

  Library& library_;
  int level_;
  std::string sources_key_;
};

}  // namespace kiln::cuda
