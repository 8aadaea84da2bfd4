#include "backends/cuda/tune/choice_cache.hpp"

#include <algorithm>

#include "backends/cuda/jit/compiler.hpp"
#include "support/format.hpp"

namespace kiln::cuda {
namespace {

int tuning_level(const Library& library) {
  const BackendOptions& options = library.options();
  return library.has_gpu() && !options.loading ? std::clamp(options.config.optimization_level, 0, 5) : 0;
}

}  // namespace

ChoiceCache::ChoiceCache(Library& library)
    : library_(library), level_(tuning_level(library)), sources_key_(embedded_sources_key()) {}

std::string ChoiceCache::file_name(const std::string& key) const {
  const DeviceProperties& device = library_.properties();
  return hash_text(format("{} {} {} {} {}", key, device.name, device.sm_count, level_, sources_key_)) + ".choice";
}

std::optional<std::string> ChoiceCache::find(const std::string& key) const {
  const KernelCache* engine = library_.options().cache;
  if (engine && engine->contains("choice/" + key)) return engine->at("choice/" + key);
  return level_ > 0 ? library_.disk().read(file_name(key)) : std::nullopt;
}

void ChoiceCache::keep(const std::string& key, const std::string& name, bool was_timed) const {
  if (was_timed) library_.disk().write(file_name(key), name);
  if (KernelCache* engine = library_.options().cache) (*engine)["choice/" + key] = name;
}

}  // namespace kiln::cuda
