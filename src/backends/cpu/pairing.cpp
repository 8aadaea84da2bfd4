#include "backends/cpu/pairing.hpp"

namespace kiln::cpu {

bool suits_pairing(const Product& product, const Device& device, Index rows) {
  const bool multiplies_floats = product.left_type() == DType::kFloat32 && !product.rounds;
  if (!device.set.spare_adders || !product.weights || !multiplies_floats || rows < 8) return false;
  const Ints& shape = product.weights->shape;
  const Index cols = shape[shape.size() - 2], words = shape.back(), lanes = device.routines.lanes;
  const Pairing& pairing = device.routines.pairing;
  const bool gathers = element_count(product.kernel) > 1;
  if (cols * words != product.weights->size() || (gathers && !pairing.repays_gathering)) return false;
  // In vector multiply-adds for each row: what pairs save, and what balancing the row and its results costs.
  const Index vectors = (words - words % pairing.group_words) * (cols - cols % (2 * lanes)) / lanes;
  const Index saved = vectors * pairing.percent_saved / 100;
  const Index spent = (gathers ? 8 : 5) * words / lanes + 3 * cols / lanes + 40;
  // Wide units halve the time of the arithmetic, but not of balancing, and have fewer turns to spare.
  return 10 * saved > (device.set.wide_units ? 65 : 13) * spent;
}

bool balance_weights(Device& device, const PanelLayout& layout, std::byte* matrix) {
  const WeightPanels weights = {reinterpret_cast<float*>(matrix), layout.panels(), layout.panel_bytes() / 4};
  float* factors = weights.data + weights.count * weights.stride;
  const Index words = layout.words();
  std::fill(factors + words, factors + layout.padded_words(), 0);
  device.for_ranges(words, layout.cols, [&](Index first, Index end, int /*thread*/) {
    device.routines.word_factors(weights, first, end, factors);
  });
  Ints tiny(static_cast<std::size_t>(weights.count));
  device.pool.run(weights.count, [&](Index panel, int /*thread*/) {
    tiny[panel] = device.routines.balance_panel(weights.data + panel * weights.stride, words, factors);
  });
  const Index most_tiny = std::ranges::max(tiny);
  factors[layout.padded_words()] = static_cast<float>(2 * most_tiny);
  return most_tiny <= words / 16;
}

}  // namespace kiln::cpu
