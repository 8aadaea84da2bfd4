// From a decoded image to an engine's input. Sizes and resampling follow torchvision on Pillow's bilinear filter.
#include <algorithm>
#include <cmath>

#include "data/image_file.hpp"
#include "kiln/data.hpp"
#include "kiln/engine.hpp"
#include "support/format.hpp"

namespace kiln {
namespace {

constexpr std::uint8_t kLetterboxGrey = 114;
constexpr std::int64_t kMaxResizedPixels = std::int64_t{1} << 27;

Tensor canvas(DType dtype, std::int64_t height, std::int64_t width) {
  if (height < 1 || width < 1 || height > kMaxResizedPixels / width) {
    refuse("cannot make an image of {} x {} pixels", width, height);
  }
  return {dtype, {height, width, 3}};
}

/// A triangle filter along one axis, widened when shrinking so that fine detail does not alias.
template <class Level>
Tensor resample(const Tensor& image, std::size_t axis, std::int64_t size) {
  const std::int64_t from = image.shape()[axis];
  if (size == from) return image;
  Tensor result =
      axis == 0 ? canvas(image.dtype(), size, image.shape()[1]) : canvas(image.dtype(), image.shape()[0], size);
  const std::int64_t outer = axis == 0 ? 1 : image.shape()[0], inner = axis == 0 ? image.shape()[1] * 3 : 3;
  const double ratio = static_cast<double>(from) / static_cast<double>(size), radius = std::max(ratio, 1.0);
  const Level* const pixels = image.as<Level>();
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
      Level* const out = result.as<Level>() + (row * size + to) * inner;
      for (std::int64_t i = 0; i < inner; ++i) {
        const Level* const in = pixels + (row * from + first) * inner + i;
        float sum = total / 2;
        for (std::size_t tap = 0; tap < weights.size(); ++tap)
          sum += weights[tap] * static_cast<float>(in[tap * inner]);
        out[i] = static_cast<Level>(sum / total);
      }
    }
  }
  return result;
}

template <class Level>
Tensor resized(const Tensor& image, std::int64_t height, std::int64_t width) {
  return resample<Level>(resample<Level>(image, 1, width), 0, height);
}

/// Crops the image around its centre, or pads it with `fill`.
template <class Level>
Tensor centred(const Tensor& image, std::int64_t height, std::int64_t width, Level fill) {
  const auto offset = [](std::int64_t from, std::int64_t to) {
    return from < to ? (from - to) / 2 : static_cast<std::int64_t>(std::nearbyint(static_cast<double>(from - to) / 2));
  };
  const std::int64_t rows = image.shape()[0], columns = image.shape()[1];
  const std::int64_t top = offset(rows, height), left = offset(columns, width);
  Tensor result = canvas(image.dtype(), height, width);
  std::fill_n(result.as<Level>(), result.size(), fill);
  for (std::int64_t row = std::max<std::int64_t>(-top, 0); row < std::min(height, rows - top); ++row) {
    std::copy_n(image.as<Level>() + ((row + top) * columns + std::max<std::int64_t>(left, 0)) * 3,
                std::min(width, columns) * 3,
                result.as<Level>() + (row * width + std::max<std::int64_t>(-left, 0)) * 3);
  }
  return result;
}

/// `fixed` holds the height and width of the input, or -1.
template <class Level>
Tensor reshape_image(Tensor image, const Preprocess& steps, const std::int64_t* fixed) {
  if (steps.resize.empty() && steps.crop.empty() && steps.letterbox.empty()) {
    return resized<Level>(image, fixed[0] > 0 ? fixed[0] : image.shape()[0],
                          fixed[1] > 0 ? fixed[1] : image.shape()[1]);
  }
  if (steps.resize.size() == 1) {
    const std::int64_t rows = image.shape()[0], columns = image.shape()[1], shorter = std::min(rows, columns);
    image = resized<Level>(image, rows * steps.resize[0] / shorter, columns * steps.resize[0] / shorter);
  } else if (!steps.resize.empty()) {
    image = resized<Level>(image, steps.resize[0], steps.resize[1]);
  }
  if (!steps.crop.empty()) image = centred<Level>(image, steps.crop.front(), steps.crop.back(), 0);
  if (steps.letterbox.empty()) return image;
  const std::int64_t height = steps.letterbox.front(), width = steps.letterbox.back();
  const auto rows = static_cast<double>(image.shape()[0]), columns = static_cast<double>(image.shape()[1]);
  const double ratio = std::min(static_cast<double>(height) / rows, static_cast<double>(width) / columns);
  image =
      resized<Level>(image, std::max(1LL, std::llround(rows * ratio)), std::max(1LL, std::llround(columns * ratio)));
  return centred<Level>(image, height, width, kLetterboxGrey * (sizeof(Level) == 1 ? 1 : kFineLevels));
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

/// Whether the steps make sense only for the levels of a 16-bit image as they are, as scale=1/65535 does.
bool expects_fine_levels(const Preprocess& steps) {
  constexpr double kLeastSpan = 0.3;  // Of what 0 to 255 would become. scale=1/1000 is below it.
  const double scale = std::abs(steps.scale), deviation = steps.std.empty() ? 1 : std::abs(steps.std[0]);
  return 255 * scale / deviation < kLeastSpan || (!steps.mean.empty() && steps.mean[0] > 255 * scale);
}

}  // namespace

Preprocess required_preprocess(const std::optional<Preprocess>& given, const TensorSpec& input) {
  const bool tells_scale = given && (given->scale != 1 || !given->mean.empty() || !given->std.empty());
  if (tells_scale || !is_float(input.dtype)) return given.value_or(Preprocess());
  refuse(
      "the input '{}' takes floats, so `preprocess` must say how pixels from 0 to 255 become them. Write scale=1/255 "
      "for "
      "0 to 1, scale=1/255,mean=0.485,0.456,0.406,std=0.229,0.224,0.225 for an ImageNet model from PyTorch, or scale=1 "
      "to leave them as they are",
      printable(input.name));
}

Tensor load_image(const std::string& path, const Preprocess& preprocess, const TensorSpec& input) {
  const std::size_t rank = input.shape.size();
  const bool last = rank >= 3 && has_channels_last(input);
  const std::int64_t channels = rank != 3 && rank != 4 ? 0 : input.shape[last ? rank - 1 : rank - 3];
  if (channels != 1 && channels != 3) {
    refuse("input '{}' of shape {} cannot take an image, which needs NCHW or NHWC with 1 or 3 channels",
           printable(input.name), to_string(input.shape));
  }
  Tensor image = size_of(input.dtype) == 1 ? read_image(path) : read_image_levels(path);
  const bool fine = image.dtype() == DType::kUInt16, whole = !is_float(input.dtype);
  const double unit = fine && !whole && !expects_fine_levels(preprocess) ? kFineLevels : 1;
  const std::int64_t* fixed = &input.shape[last ? rank - 3 : rank - 2];
  image = fine ? reshape_image<std::uint16_t>(image, preprocess, fixed)
               : reshape_image<std::uint8_t>(image, preprocess, fixed);
  const Tensor levels = image.cast(DType::kUInt16);

  const std::int64_t height = image.shape()[0], width = image.shape()[1], area = height * width;
  Ints shape = last ? Ints{height, width, channels} : Ints{channels, height, width};
  if (rank == 4) shape.insert(shape.begin(), 1);
  const Tensor result(DType::kFloat32, shape);
  for (std::int64_t channel = 0; channel < channels; ++channel) {
    const double mean = for_channel(preprocess.mean, channel, channels, 0);
    const double deviation = for_channel(preprocess.std, channel, channels, 1);
    const std::int64_t source = preprocess.channel_order == "bgr" ? 2 - channel : channel;
    for (std::int64_t index = 0; index < area; ++index) {
      const std::uint16_t* rgb = levels.as<std::uint16_t>() + index * 3;
      const int pixel = channels == 3 ? rgb[source] : (299 * rgb[0] + 587 * rgb[1] + 114 * rgb[2] + 500) / 1000;
      const auto value = static_cast<float>((pixel / unit * preprocess.scale - mean) / deviation);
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
