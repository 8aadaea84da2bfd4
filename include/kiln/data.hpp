// Input data: NumPy files and images. Formats are recognised by content.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "kiln/tensor.hpp"

namespace kiln {

struct TensorSpec;

enum class DataFormat { kUnknown, kNpy, kNpz, kJpeg, kPng };

/// Refuses a missing or unreadable file.
DataFormat data_format(const std::string& path);
/// Whether it is a NumPy file, and not a zip archive of something else, such as a spreadsheet.
bool holds_arrays(const std::string& path);

struct NamedTensor {
  std::string name;
  Tensor tensor;
};

/// Reads one array of a NumPy file from front to back, so that it need not fit in memory.
class ArrayReader {
 public:
  /// One reader for each array of an .npz file, or a single unnamed one for an .npy file.
  static std::vector<ArrayReader> open(const std::string& path);

  const std::string& name() const;
  DType dtype() const;
  const Ints& shape() const;
  std::int64_t rows_left() const;
  /// The next `count` rows along dimension 0, or as many as are left. A scalar is one row.
  Tensor read_rows(std::int64_t count);

  class Impl;
  explicit ArrayReader(std::shared_ptr<Impl> impl);

 private:
  std::shared_ptr<Impl> impl_;
};

/// Every array of an .npz or .npy file, whole.
std::vector<NamedTensor> read_arrays(const std::string& path);
/// These replace `path` atomically. Types that NumPy lacks are widened without loss.
void write_npy(const std::string& path, const Tensor& tensor);
void write_npz(const std::string& path, const std::vector<NamedTensor>& arrays);

/// How an image becomes an input: resized, cropped or letterboxed, then `(pixel * scale - mean) / std` on pixels from
/// 0 to 255. With none of the three sizes, an image is stretched to the size that the input fixes.
struct Preprocess {
  Ints resize;     ///< The length of the shorter side, or height and width.
  Ints crop;       ///< From the centre: a side, or height and width.
  Ints letterbox;  ///< Fits the image, centred, on a grey (114) canvas: a side, or height and width.
  double scale = 1;
  std::vector<double> mean, std;      ///< One value, or one for each channel in `channel_order`.
  std::string channel_order = "rgb";  ///< Or "bgr".

  /// Takes a JSON object, or text such as "resize=256,crop=224x224,scale=1/255,mean=0.485,0.456,0.406".
  static Preprocess parse(std::string_view text);
  std::string to_json() const;
  bool operator==(const Preprocess&) const = default;
};

/// A JPEG or PNG file as uint8 [height, width, 3] RGB, turned upright by its EXIF tag, without its alpha channel.
Tensor read_image(const std::string& path);

/// An image file as a batch of one in the type, layout and channel count (1 or 3) of `input`, of which only `name`,
/// `dtype`, `shape` and `format` are read. A 16-bit PNG keeps its levels: see docs/cli.md.
Tensor load_image(const std::string& path, const Preprocess& preprocess, const TensorSpec& input);
/// The setting `preprocess`. Refuses to do without it for a float input, whose scale nothing else tells.
Preprocess required_preprocess(const std::optional<Preprocess>& given, const TensorSpec& input);

/// Joins host tensors of one type along dimension 0.
Tensor concatenate_rows(const std::vector<Tensor>& parts);

}  // namespace kiln
