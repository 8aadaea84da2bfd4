#include <algorithm>

#include "backends/reference/sliding_window.hpp"

namespace kiln::reference {

// A maximum passes NaN on and never takes padding. A window that counts no pixel has the average 0.
void compute(const op::Pool& op, const Invocation& call) {
  const SlidingWindow window(op.window, op.kernel, false, call);
  const std::int64_t channels = call.out[0].shape.back(), pixels = call.out[0].size() / channels;
  const bool is_max = op.fn == PoolFn::kMax;
  with_wide_type(call.in[0].dtype, [&]<class T>(T) {
    const std::vector<T> x = load<T>(call.in[0]);
    std::vector<T> y(pixels * channels, is_max ? extreme_of<T>(call.in[0].dtype, true) : 0);
    Ints taps;
    for (std::int64_t pixel = 0; pixel < pixels; ++pixel) {
      window.find_taps(pixel, taps);
      T* totals = y.data() + pixel * channels;
      std::int64_t counted = 0;
      for (const std::int64_t tap : taps) {
        if (tap >= 0 || (tap == SlidingWindow::kPadding && op.count_padding)) ++counted;
        for (std::int64_t c = 0; c < channels && tap >= 0; ++c) {
          totals[c] = is_max ? larger(totals[c], x[tap * channels + c]) : totals[c] + x[tap * channels + c];
        }
      }
      for (std::int64_t c = 0; c < channels && !is_max && counted > 0; ++c) totals[c] /= static_cast<T>(counted);
    }
    store(y, call.out[0]);
  });
}

}  // namespace kiln::reference
