// GridSample and RoiAlign, which read an image at coordinates that are data. `read` is as in sampling.cuh.
#pragma once

enum class GridPadding { kZeros, kBorder, kReflection };

/// One axis of a GridSample. Coordinates are doubles, so that they round to the same pixels as on the host.
template <Interpolation kInterpolation, GridPadding kPadding, bool kAlignCorners>
struct GridAxis {
  static constexpr int kTaps = kInterpolation == Interpolation::kCubic    ? 4
                               : kInterpolation == Interpolation::kLinear ? 2
                                                                          : 1;
  int pixels[kTaps];
  f64 weights[kTaps];  // Zero for a tap that adds nothing.

  static DEV f64 padded(f64 x, f64 last) {
    const f64 margin = kAlignCorners ? 0 : 0.5, span = last + 2 * margin;
    if (kPadding == GridPadding::kZeros || !(x < -margin || x > last + margin)) return x;
    if (kPadding == GridPadding::kBorder || span == 0) return x < 0 ? 0 : last;
    const f64 phase = fmod(fabs(x + margin), 2 * span);
    return (phase <= span ? phase : 2 * span - phase) - margin;
  }

  DEV void locate(f64 coordinate, int size) {
    const f64 last = size - 1, margin = kAlignCorners ? 0 : 0.5;
    f64 x = __dmul_rn((coordinate + 1) / 2, last + 2 * margin) - margin;
    x = padded(kTaps == 1 ? rint(x) : x, last);
    UNROLL
    for (int tap = 0; tap < kTaps; ++tap) {
      const f64 position = floor(x) + tap - (kTaps == 4), source = padded(position, last);
      const bool inside = source >= 0 && source <= last;
      pixels[tap] = inside ? int(source) : 0;
      weights[tap] = inside ? filter_weight({kInterpolation, {}, {}, false, false, -0.75}, position - x) : 0;
    }
  }
};

/// `points` counts those of one image's grid.
template <int kCount, class Line, class Coordinate, int kRank, class Real, class Read, class ReadGrid>
DEV void grid_sample(const int (&sizes)[kRank], int channels, int points, u32 i, Real* y, Read read, ReadGrid grid) {
  const u32 point = i / channels;
  Line lines[kRank];
  int taps = 1;
  UNROLL
  for (int d = 0; d < kRank; ++d) {
    Coordinate coordinate;
    grid((point + 1) * kRank - 1 - d, &coordinate);  // A grid lists the innermost axis first.
    lines[d].locate(coordinate, sizes[d]);
    taps *= Line::kTaps;
  }
  fill<kCount>(y, 0);
#pragma unroll 4
  for (int tap = 0; tap < taps; ++tap) {
    int pixel = point / points, rest = tap;
    f64 weight = 1;
    UNROLL
    for (int d = 0; d < kRank; ++d, rest /= Line::kTaps) {
      pixel = pixel * sizes[d] + lines[d].pixels[rest % Line::kTaps];
      weight *= lines[d].weights[rest % Line::kTaps];
    }
    if (weight == 0) continue;
    Real values[kCount];
    read(pixel * channels + i % channels, values);
    UNROLL
    for (int j = 0; j < kCount; ++j) y[j] += Real(weight) * values[j];
  }
}

struct RoiMethod {
  bool largest, half_pixel;
  int rows, columns, sampling_ratio;
  f64 scale;
};

/// One bin along one side of a box.
struct RoiBin {
  f64 start, size, samples;
  int last;

  DEV RoiBin(const RoiMethod& method, f64 from, f64 to, int bin, int bins, int pixels) : last(pixels - 1) {
    const f64 extent = (to - from) * method.scale;
    size = (method.half_pixel || !(extent < 1) ? extent : 1) / bins;
    start = from * method.scale - (method.half_pixel ? 0.5 : 0) + bin * size;
    samples = method.sampling_ratio > 0 ? method.sampling_ratio : ceil(size);
  }

  /// Whether a sample is on the image, and if so between which pixels.
  DEV bool locate(int sample, int (&pixels)[2], f64 (&weights)[2]) const {
    const f64 x = start + (sample + 0.5) / samples * size, inside = fmin(fmax(x, 0.0), f64(last));
    pixels[0] = int(inside), pixels[1] = min(pixels[0] + 1, last);
    weights[1] = inside - pixels[0], weights[0] = 1 - weights[1];
    return last >= 0 && x >= -1 && x <= last + 1;
  }
};

/// `sizes` are the images' count, height, width and channels. An image that does not exist reads as zeros, and a box
/// that is far larger than any image gives NaN.
template <int kCount, class Coordinate, class Index, class Real, class Read, class ReadBox, class ReadImage>
DEV void roi_align(Faults& faults, const RoiMethod& method, const int (&sizes)[4], u32 i, Real* y, Read read,
                   ReadBox read_box, ReadImage read_image) {
  constexpr f64 kMostSamples = 1 << 14;
  const u32 bin = i / sizes[3], roi = bin / method.columns / method.rows;
  Coordinate box[4];
  Index image;
  read_box(roi * 4, box);
  read_image(roi, &image);
  const RoiBin rows(method, box[1], box[3], bin / method.columns % method.rows, method.rows, sizes[1]);
  const RoiBin columns(method, box[0], box[2], bin % method.columns, method.columns, sizes[2]);
  const bool is_wild = rows.samples > kMostSamples || columns.samples > kMostSamples || image < 0 || image >= sizes[0];
  faults.note(is_wild, Fault::kIndex);
  if (is_wild || !(rows.samples > 0 && columns.samples > 0)) return fill<kCount>(y, 0);

  fill<kCount>(y, method.largest ? lowest<Real>() : 0);
  bool strays = false;
  int ys[2], xs[2];
  f64 y_weights[2], x_weights[2];
  for (int row = 0; row < rows.samples; ++row) {
    const bool row_inside = rows.locate(row, ys, y_weights);
    strays |= !row_inside;
    for (int column = 0; row_inside && column < columns.samples; ++column) {
      const bool inside = columns.locate(column, xs, x_weights);
      strays |= !inside;
      UNROLL
      for (int tap = 0; tap < 4; ++tap) {
        if (!inside) break;
        Real values[kCount];
        read(((int(image) * sizes[1] + ys[tap / 2]) * sizes[2] + xs[tap % 2]) * sizes[3] + i % sizes[3], values);
        const Real weight = y_weights[tap / 2] * x_weights[tap % 2];
        UNROLL
        for (int j = 0; j < kCount; ++j)
          y[j] = method.largest ? fn_max(y[j], weight * values[j]) : y[j] + weight * values[j];
      }
    }
  }
  UNROLL
  for (int j = 0; j < kCount; ++j) {
    y[j] = !method.largest ? y[j] / Real(rows.samples * columns.samples) : strays ? fn_max(y[j], Real(0)) : y[j];
  }
}
