#include "backends/cuda/tunable.hpp"

#include <algorithm>
#include <cmath>

#include "support/format.hpp"

namespace kiln::cuda {

std::int64_t offset_of(std::int64_t index, const Ints& shape, const Ints& strides) {
  std::int64_t offset = 0;
  for (std::size_t axis = shape.size(); axis-- > 0; index /= shape[axis]) offset += index % shape[axis] * strides[axis];
  return offset;
}

std::string TunableKernel::name() const {
  std::vector<std::string> parts = {family()};
  for (const Choice& choice : choices) {
    if (std::find(parts.begin(), parts.end(), choice.variant) == parts.end()) parts.push_back(choice.variant);
  }
  return join(parts, " ");
}

std::unique_ptr<Launch> TunableKernel::bind(const Arguments& shapes, const Bindings& symbols) const {
  const auto distance = [size = static_cast<double>(shapes.outputs[0].size())](const Choice& choice) {
    return std::abs(std::log((size + 1) / static_cast<double>(choice.size + 1)));
  };
  const auto nearest = std::min_element(choices.begin(), choices.end(),
                                        [&](const Choice& a, const Choice& b) { return distance(a) < distance(b); });
  if (nearest == choices.end()) fail("the kernel {} was bound before it was tuned", family());
  return bind_choice(*nearest, shapes, symbols);
}

}  // namespace kiln::cuda
