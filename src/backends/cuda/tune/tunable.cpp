#include "backends/cuda/tune/tunable.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "backends/cuda/tune/rivals.hpp"
#include "support/format.hpp"

namespace kiln::cuda {

bool TunableKernel::is_idle(const Bindings& symbols) const {
  return (idles_at && idles_at(symbols)) || (rivalry && !rivalry->takes(route, symbols));
}

std::string TunableKernel::name() const {
  std::vector<std::string> parts = {family()};
  for (const Choice& choice : choices) {
    if (std::ranges::count(parts, choice.variant.name) == 0) parts.push_back(choice.variant.name);
  }
  return join(parts, " ");
}

std::string TunableKernel::source() const {
  std::string text;
  for (const KernelSource& source : sources(choices.at(0).variant)) text += source.text + "\n";
  return text;
}

std::unique_ptr<Launch> TunableKernel::bind(const Arguments& shapes, const Bindings& symbols) const {
  const std::int64_t size = shapes.outputs[0].size();
  const Choice *below = nullptr, *above = nullptr;
  for (const Choice& choice : choices) {
    if (choice.size <= size && (!below || choice.size > below->size)) below = &choice;
    if (choice.size >= size && (!above || choice.size < above->size)) above = &choice;
  }
  if (!below && !above) fail("the kernel {} was bound before it was tuned", family());
  if (!below || !above || below == above) return bind_choice(below ? *below : *above, shapes, symbols);
  const auto cost = [&](const Choice* choice) {
    const double ratio = static_cast<double>(size + 1) / static_cast<double>(choice->size + 1);
    return std::pair(estimate(choice->variant, shapes), std::abs(std::log(ratio)));
  };
  return bind_choice(cost(below) < cost(above) ? *below : *above, shapes, symbols);
}

}  // namespace kiln::cuda
