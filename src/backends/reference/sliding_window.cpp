#include "backends/reference/sliding_window.hpp"

#include <algorithm>

namespace kiln::reference {

SlidingWindow::SlidingWindow(const Window& window, const Ints& kernel, bool transposed, const Invocation& call) {
  for (std::size_t i = 0; i < kernel.size(); ++i) {
    Axis axis{call.in[0].shape[i + 1], call.out[0].shape[i + 1], kernel[i]};
    const std::int64_t stride = window.strides[i], dilation = window.dilations[i];
    const std::int64_t begin = window.pads_begin[i].evaluate(call.symbols);
    const std::int64_t padded_end = axis.in + window.pads_end[i].evaluate(call.symbols);
    for (std::int64_t position = 0; position < axis.out; ++position) {
      for (std::int64_t tap = 0; tap < axis.kernel; ++tap) {
        std::int64_t source = position * stride + tap * dilation - begin;
        if (transposed) {
          const std::int64_t spread = position + begin - tap * dilation;
          source = spread % stride == 0 ? spread / stride : kPadding;
        }
        axis.sources.push_back(source >= 0 && source < axis.in ? source : source < padded_end ? kPadding : kOverhang);
      }
    }
    pixels_per_image_ *= axis.out;
    axes_.push_back(std::move(axis));
  }
}

void SlidingWindow::find_taps(std::int64_t pixel, Ints& taps) const {
  taps.assign(1, pixel / pixels_per_image_);
  std::int64_t inner = pixels_per_image_;
  for (const Axis& axis : axes_) {
    inner /= axis.out;
    const std::int64_t* sources = axis.sources.data() + pixel / inner % axis.out * axis.kernel;
    // Each tap so far becomes `kernel` taps; from the back, so that none is overwritten before it is read.
    const std::int64_t before = std::ssize(taps);
    taps.resize(before * axis.kernel);
    for (std::int64_t i = before - 1; i >= 0 && axis.kernel > 0; --i) {
      const std::int64_t outer = taps[i];
      for (std::int64_t k = 0; k < axis.kernel; ++k) {
        const std::int64_t outside = std::min(outer, sources[k]);
        taps[i * axis.kernel + k] = outside < 0 ? outside : outer * axis.in + sources[k];
      }
    }
  }
}

}  // namespace kiln::reference
