// JPEG and PNG decoding. Both libraries report errors through a callback that must not return: ours throw.
#include "data/image_file.hpp"

#include <cstdio>  // Before jpeglib.h, which uses FILE.

#include <jerror.h>
#include <jpeglib.h>
#include <libexif/exif-data.h>
#include <png.h>

#include <algorithm>
#include <utility>

#include "kiln/data.hpp"
#include "support/files.hpp"
#include "support/format.hpp"

namespace kiln {
namespace {

constexpr std::int64_t kMaxImagePixels = std::int64_t{1} << 27;

Tensor blank_image(std::int64_t height, std::int64_t width, std::int64_t channels, DType dtype = DType::kUInt8) {
  if (height * width > kMaxImagePixels) {
    refuse("the image has {} x {} pixels; the limit is {}", width, height, kMaxImagePixels);
  }
  return {dtype, {height, width, channels}};
}

constexpr std::string_view kExifMark("Exif\0\0", 6);

/// The orientation tag, from 1 to 8, of data that starts with `kExifMark`. Viewers ignore damaged data, and so do we.
unsigned exif_orientation(std::string_view bytes) {
  const std::unique_ptr<ExifData, void (*)(ExifData*)> exif(
      exif_data_new_from_data(reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size()), exif_data_unref);
  const ExifEntry* entry = exif ? exif_content_get_entry(exif->ifd[EXIF_IFD_0], EXIF_TAG_ORIENTATION) : nullptr;
  return entry && entry->size >= 2 ? exif_get_short(entry->data, exif_data_get_byte_order(exif.get())) : 1;
}

Tensor upright(const Tensor& image, unsigned orientation) {
  if (orientation < 2 || orientation > 8) return image;
  TensorView view{image.data(), image.dtype(), image.shape(), dense_strides(image.shape())};
  const auto flip = [&](std::size_t axis) {
    view.data = view.as<char>() + (view.shape[axis] - 1) * view.strides[axis] * size_of(view.dtype);
    view.strides[axis] = -view.strides[axis];
  };
  if (orientation > 4) {
    std::swap(view.shape[0], view.shape[1]);
    std::swap(view.strides[0], view.strides[1]);
  }
  const unsigned mirroring = (orientation - 1) % 4;  // None, left to right, both, top to bottom.
  if (mirroring == 1 || mirroring == 2) flip(1);
  if (mirroring >= 2) flip(0);
  return Tensor::copy_of(view);
}

[[noreturn]] void throw_jpeg_error(j_common_ptr jpeg) {
  char message[JMSG_LENGTH_MAX];
  jpeg->err->format_message(jpeg, message);
  refuse("{}", message);
}

/// Four-channel JPEG files hold inverted inks, as Photoshop wrote them.
Tensor inks_to_rgb(const Tensor& inks) {
  Tensor image = blank_image(inks.shape()[0], inks.shape()[1], 3);
  for (std::int64_t index = 0, count = image.size(); index < count; ++index) {
    const std::uint8_t* pixel = inks.as<std::uint8_t>() + index / 3 * 4;
    image.as<std::uint8_t>()[index] = static_cast<std::uint8_t>((pixel[index % 3] * pixel[3] + 127) / 255);
  }
  return image;
}

Tensor decode_jpeg(std::string_view bytes) {
  jpeg_error_mgr errors{};
  jpeg_decompress_struct jpeg{};
  jpeg.err = jpeg_std_error(&errors);
  errors.error_exit = throw_jpeg_error;
  errors.emit_message = [](j_common_ptr source, int level) {
    const int code = source->err->msg_code;  // libjpeg only warns of missing data, and paints it grey.
    if (level < 0 && (code == JWRN_JPEG_EOF || code == JWRN_HIT_MARKER)) throw_jpeg_error(source);
  };
  jpeg_create_decompress(&jpeg);
  const std::unique_ptr<jpeg_decompress_struct, void (*)(j_decompress_ptr)> cleanup(&jpeg, jpeg_destroy_decompress);
  jpeg_mem_src(&jpeg, reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size());
  jpeg_save_markers(&jpeg, JPEG_APP0 + 1, 0xffff);
  jpeg_read_header(&jpeg, TRUE);

  unsigned orientation = 1;
  for (jpeg_saved_marker_ptr marker = jpeg.marker_list; marker != nullptr; marker = marker->next) {
    const std::string_view data(reinterpret_cast<const char*>(marker->data), marker->data_length);
    if (data.starts_with(kExifMark)) orientation = exif_orientation(data);
  }
  const bool inks = jpeg.num_components == 4;
  jpeg.out_color_space = inks ? JCS_CMYK : JCS_RGB;
  const Tensor image = blank_image(jpeg.image_height, jpeg.image_width, inks ? 4 : 3);
  jpeg_start_decompress(&jpeg);
  while (jpeg.output_scanline < jpeg.output_height) {
    JSAMPROW row = image.as<JSAMPLE>() + jpeg.output_scanline * image.shape()[1] * image.shape()[2];
    jpeg_read_scanlines(&jpeg, &row, 1);
  }
  return upright(inks ? inks_to_rgb(image) : image, orientation);
}

struct PngReader {
  png_structp png = png_create_read_struct(
      PNG_LIBPNG_VER_STRING, nullptr, [](png_structp, const char* message) { refuse("{}", message); },
      [](png_structp, const char*) {});
  png_infop info = png_create_info_struct(png);

  ~PngReader() { png_destroy_read_struct(&png, &info, nullptr); }
};

Tensor decode_png(std::string_view bytes) {
  const PngReader reader;
  png_structp png = reader.png;
  if (reader.info == nullptr) fail("libpng could not start");
  png_set_read_fn(png, &bytes, [](png_structp source, png_bytep into, std::size_t count) {
    auto& rest = *static_cast<std::string_view*>(png_get_io_ptr(source));
    if (count > rest.size()) refuse("the file is truncated");
    std::copy_n(rest.data(), count, into);
    rest.remove_prefix(count);
  });
  png_read_info(png, reader.info);
  const DType dtype = png_get_bit_depth(png, reader.info) == 16 ? DType::kUInt16 : DType::kUInt8;
  const Tensor image =
      blank_image(png_get_image_height(png, reader.info), png_get_image_width(png, reader.info), 3, dtype);
  png_set_expand(png);
  png_set_swap(png);
  png_set_strip_alpha(png);
  png_set_gray_to_rgb(png);
  std::vector<png_bytep> rows(image.shape()[0]);
  for (std::size_t row = 0; row < rows.size(); ++row)
    rows[row] = static_cast<png_bytep>(image.data()) + row * image.shape()[1] * 3 * size_of(dtype);
  png_read_image(png, rows.data());
  if (bytes.find("eXIf") != std::string_view::npos) png_read_end(png, reader.info);  // It may follow the pixels.

  png_uint_32 exif_size = 0;
  png_bytep exif = nullptr;
  png_get_eXIf_1(png, reader.info, &exif_size, &exif);
  return upright(image, exif_orientation(std::string(kExifMark).append(exif, exif + exif_size)));
}

}  // namespace

Tensor read_image_levels(const std::string& path) {
  const DataFormat kind = data_format(path);
  if (kind != DataFormat::kJpeg && kind != DataFormat::kPng) refuse("{} is not a JPEG or PNG image", printable(path));
  const Bytes file = Bytes::read(path);
  return with_context([&] { return printable(path); },
                      [&] { return kind == DataFormat::kJpeg ? decode_jpeg(file.text()) : decode_png(file.text()); });
}

Tensor read_image(const std::string& path) {
  Tensor levels = read_image_levels(path);
  if (levels.dtype() == DType::kUInt8) return levels;
  Tensor image(DType::kUInt8, levels.shape());
  std::transform(levels.as<std::uint16_t>(), levels.as<std::uint16_t>() + levels.size(), image.as<std::uint8_t>(),
                 [](int level) { return static_cast<std::uint8_t>((level + kFineLevels / 2) / kFineLevels); });
  return image;
}

}  // namespace kiln
