// From a decoded image to an engine's input. Sizes and resampling follow torchvision on Pillow's bilinear filter.
#include <algorithm>
#include <cmath>

#include "kiln/data.hpp"
#include "kiln/engine.hpp"
#include "support/format.hpp"

namespace kiln {
namespace {

constexpr std::uint8_t kLetterboxGrey = 114;
constexpr std::int64_t kMaxResizedPixels = std::int64_t{1} << 27;

Tensor canvas(std::int64_t height, std::int64_t width) {
  if (height < 1 || width < 1 || height > kMaxResizedPixels / width) {
    refuse("cannot make an image of {} x {} pixels", width, height);
  }
  return {DType::kUInt8, {height, width, 3}};
}

/// A triangle filter along one axis, widened when shrinking so that fine detail does not alias.
Tensor resample(const Tensor& image, std::size_t axis, std::int64_t size) {
  const std::int64_t from = image.shape()[axis];
  if (size == from) return image;
  Tensor result = axis == 0 ? canvas(size, image.shape()[1]) : canvas(image.shape()[0], size);
  const std::int64_t outer = axis == 0 ? 1 : image.shape()[0], inner = axis == 0 ? image.shape()[1] * 3 : 3;
  const double ratio = static_cast<double>(from) / static_cast<double>(size), radius = std::max(ratio, 1.0);
  const std::uint8_t* const pixels = image.as<std::uint8_t>();
  std::vector<float> weights;
  for (std::int64_t to = 0; to < size; ++to) {
    const double centre = (static_cast<double>(to) + 0.5) * ratio;
    const std::int64_t first = std::max<std::int64_t>(std::llround(centre - radius), 0);
    weights.clear();
    float total = 0;
    for (std::int64_t at = first; at < std::min<std::int64_t>(std::llround(centre + radius), from); ++at) {
      total += weights.emplace_back(std::max(0.0, 1 - std::abs(static_cast<double>(at) + 0.5 - centre) / radius));
    }
    for (std::int64_t row = 0; row < outer; ++row) {
      std::uint8_t* const out = result.as<std::uint8_t>() + (row * size + to) * inner;
      for (std::int64_t i = 0; i < inner; ++i) {
        const std::uint8_t* const in = pixels + (row * from + first) * inner + i;
        float sum = total / 2;
        for (std::size_t tap = 0; tap < weights.size(); ++tap)
          sum += weights[tap] * static_cast<float>(in[tap * inner]);
        out[i] = static_cast<std::uint8_t>(sum / total);
      }
    }
  }
  return result;
}

Tensor resized(const Tensor& image, std::int64_t height, std::int64_t width) {
  return resample(resample(image, 1, width), 0, height);
}

/// Crops the image around its centre, or pads it with `fill`.
Tensor centred(const Tensor& image, std::int64_t height, std::int64_t width, std::uint8_t fill) {
  const auto offset = [](std::int64_t from, std::int64_t to) {
    return from < to ? (from - to) / 2 : static_cast<std::int64_t>(std::nearbyint(static_cast<double>(from - to) / 2));
  };
  const std::int64_t rows = image.shape()[0], columns = image.shape()[1];
  const std::int64_t top = offset(rows, height), left = offset(columns, width);
  Tensor result = canvas(height, width);
  std::fill_n(result.as<std::uint8_t>(), result.size(), fill);
  for (std::int64_t row = std::max<std::int64_t>(-top, 0); row < std::min(height, rows - top); ++row) {
    std::copy_n(image.as<std::uint8_t>() + ((row + top) * columns + std::max<std::int64_t>(left, 0)) * 3,
                std::min(width, columns) * 3,
                result.as<std::uint8_t>() + (row * width + std::max<std::int64_t>(-left, 0)) * 3);
  }
  return result;
}

Tensor reshape_image(Tensor image, const Preprocess& steps) {
  if (steps.resize.size() == 1) {
    const std::int64_t rows = image.shape()[0], columns = image.shape()[1], shorter = std::min(rows, columns);
    image = resized(image, rows * steps.resize[0] / shorter, columns * steps.resize[0] / shorter);
  } else if (!steps.resize.empty()) {
    image = resized(image, steps.resize[0], steps.resize[1]);
  }
  if (!steps.crop.empty()) image = centred(image, steps.crop.front(), steps.crop.back(), 0);
  if (steps.letterbox.empty()) return image;
  const std::int64_t height = steps.letterbox.front(), width = steps.letterbox.back();
  const auto rows = static_cast<double>(image.shape()[0]), columns = static_cast<double>(image.shape()[1]);
  const double ratio = std::min(static_cast<double>(height) / rows, static_cast<double>(width) / columns);
  image = resized(image, std::max(1LL, std::llround(rows * ratio)), std::max(1LL, std::llround(columns * ratio)));
  return centred(image, height, width, kLetterboxGrey);
}

bool has_channels_last(const TensorSpec& input) {
  const std::string layout = lowercase(input.format);
  if (!layout.empty()) return layout == "nhwc" || layout == "channels_last";
  const auto is_channels = [](std::int64_t size) { return size == 1 || size == 3; };
  return is_channels(input.shape.back()) && !is_channels(input.shape[input.shape.size() - 3]);
}

double for_channel(const std::vector<double>& values, std::int64_t channel, std::int64_t channels, double unset) {
  if (values.size() <= 1) return values.empty() ? unset : values[0];
  if (std::ssize(values) != channels) refuse("preprocess has {} values for {} channel(s)", values.size(), channels);
  return values[channel];
}

}  // namespace

Tensor load_image(const std::string& path, const Preprocess& preprocess, const TensorSpec& input) {
  const std::size_t rank = input.shape.size();
  const bool last = rank >= 3 && has_channels_last(input);
  const std::int64_t channels = rank != 3 && rank != 4 ? 0 : input.shape[last ? rank - 1 : rank - 3];
  if (channels != 1 && channels != 3) {
    refuse("input '{}' of shape {} cannot take an image, which needs NCHW or NHWC with 1 or 3 channels",
           printable(input.name), to_string(input.shape));
  }
  Tensor image = reshape_image(read_image(path), preprocess);
  if (preprocess.resize.empty() && preprocess.crop.empty() && preprocess.letterbox.empty()) {
    const std::int64_t* fixed = &input.shape[last ? rank - 3 : rank - 2];
    image = resized(image, fixed[0] > 0 ? fixed[0] : image.shape()[0], fixed[1] > 0 ? fixed[1] : image.shape()[1]);
  }

  const std::int64_t height = image.shape()[0], width = image.shape()[1], area = height * width;
  Ints shape = last ? Ints{height, width, channels} : Ints{channels, height, width};
  if (rank == 4) shape.insert(shape.begin(), 1);
  const Tensor result(DType::kFloat32, shape);
  const bool whole = !is_float(input.dtype);
  for (std::int64_t channel = 0; channel < channels; ++channel) {
    const double mean = for_channel(preprocess.mean, channel, channels, 0);
    const double deviation = for_channel(preprocess.std, channel, channels, 1);
    const std::int64_t source = preprocess.channel_order == "bgr" ? 2 - channel : channel;
    for (std::int64_t index = 0; index < area; ++index) {
      const std::uint8_t* rgb = image.as<std::uint8_t>() + index * 3;
      const int pixel = channels == 3 ? rgb[source] : (299 * rgb[0] + 587 * rgb[1] + 114 * rgb[2] + 500) / 1000;
      const auto value = static_cast<float>((pixel * preprocess.scale - mean) / deviation);
      result.as<float>()[last ? index * channels + channel : channel * area + index] = value;
    }
  }
  Tensor converted = result.cast(input.dtype);
  if (whole && converted.to_doubles() != result.to_doubles()) {
    refuse("input '{}' takes {}, which cannot hold the preprocessed pixels; leave out scale, mean and std",
           printable(input.name), to_string(input.dtype));
  }
  return converted;
}

}  // namespace kiln
