#include "backends/cpu/winograd.hpp"

#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <numeric>

namespace kiln::cpu {
namespace {

/// Weights are [block of output channels, point, panel, channel, column], the order in which they are read.
constexpr Index kWinogradCols = 2 * kMaxLanes;

/// Larger weights do not stay in the second-level cache.
constexpr Index kHeavyBytes = 1 << 20;

Index point_count(int tile) { return (tile + 2) * (tile + 2); }
Index channels_of(const Product& product) { return product.weights->shape[2] / 9; }
Index words_of(const Product& product) { return channels_of(product) / (is_8bit(product.left_type()) ? 2 : 1); }

WinogradTransforms transforms_for(const Device& device, const Product& product, int tile) {
  const DType type = product.left_type();
  return device.routines.winograd(tile, type == DType::kUInt8  ? Pixels::kUInt8
                                        : type == DType::kInt8 ? Pixels::kInt8
                                                               : Pixels::kFloats);
}

bool is_plain_3x3(const Product& product, Index lanes) {
  if (!product.conv || !product.weights || product.groups != 1 || product.kernel != Ints{3, 3}) return false;
  const Window& window = product.conv->window;
  return window.strides == Ints{1, 1} && window.dilations == Ints{1, 1} && words_of(product) >= kMaxLanes &&
         product.weights->shape[1] % lanes == 0 && product.inputs[0].has_dense_rows();
}

/// No sum of these int8 weights times bytes is as large.
Index bound_on_sums(const TensorView& weights) {
  Index largest = 0;
  for (Index col = 0; col < weights.shape[1]; ++col) {
    int sizes = 0, total = 0;
    for (const std::int8_t weight : std::span(weights.as<std::int8_t>() + col * weights.shape[2], weights.shape[2])) {
      sizes += std::abs(weight);
      total += weight;
    }
    largest = std::max(largest, Index{sizes} + std::abs(total));
  }
  return 128 * largest + 1;
}

class WinogradConv {
 public:
  WinogradConv(Device& device, const Product& product, int tile, const std::byte* packed, const Arguments& shapes,
               const Bindings& symbols, Workspace& workspace)
      : device_(&device),
        packed_(packed),
        weights_(*product.weights),
        tile_(tile),
        integers_(is_8bit(product.left_type())),
        transforms_(transforms_for(device, product, tile)),
        epilogue_(device.routines, product.epilogue, product.sum_type(), shapes.inputs, shapes.outputs[0],
                  integers_ ? Epilogue::Reach::kBytes : Epilogue::Reach::kFloats),
        slides_(product.slides(shapes.inputs[0].shape, shapes.outputs[0].shape, symbols)),
        strides_(byte_strides(shapes.inputs[0], shapes.inputs[0].shape)),
        channels_(shapes.inputs[0].shape[3]),
        words_(words_of(product)),
        cols_(shapes.outputs[0].shape[3]),
        tiles_down_(ceil_div(slides_[1].out, tile)),
        tiles_across_(ceil_div(slides_[2].out, tile)),
        tiles_(slides_[0].out * tiles_down_ * tiles_across_),
        padding_(static_cast<std::size_t>(4 * words_),
                 static_cast<std::byte>(integers_ ? product.conv->pad_value : 0)) {
    const Index points = point_count(tile);
    divide_work();
    // An odd number of cache lines from one point to the next spreads them over the cache's sets.
    const Index part = ceil_div(tiles_, tile_parts_);
    input_stride_ = round_up(part * words_, 32) + 16;
    product_stride_ = part * kWinogradCols + 16;
    inputs_ = workspace.per_thread(4 * points * input_stride_);
    products_ = workspace.per_thread(4 * points * product_stride_);
    if (integers_) sums_ = workspace.per_thread(4 * part * tile * tile * kWinogradCols);
  }

  void operator()(const Arguments& arguments) const {
    const Addresses addresses = {arguments.inputs.data(), address(arguments.outputs[0])};
    device_->pool.run(tile_parts_ * col_parts_, [&](Index task, int thread) {
      const Index t = task / col_parts_, c = task % col_parts_, blocks = ceil_div(cols_, kWinogradCols);
      const Index first = tiles_ * t / tile_parts_, count = tiles_ * (t + 1) / tile_parts_ - first;
      const Index first_col = blocks * c / col_parts_ * kWinogradCols;
      const Index end_col = std::min(cols_, blocks * (c + 1) / col_parts_ * kWinogradCols);
      float* inputs = inputs_.in<float>(arguments.workspace, thread);
      float* products = products_.in<float>(arguments.workspace, thread);
      for (Index i = 0; i < count; ++i) transform_input(address(arguments.inputs[0]), first + i, inputs + i * words_);
      bool is_spoilt = false;
      for (Index col = first_col; col < end_col; col += kWinogradCols) {
        multiply(inputs, count, col, products);
        if (col == first_col && !integers_) is_spoilt = !are_finite(products, count);
        for_stretches(first, count, [&](const Stretch& stretch) {
          const float* points = products + (stretch.first - first) * kWinogradCols;
          integers_ ? output_integers(addresses, points, stretch, col, sums_.in<float>(arguments.workspace, thread))
                    : output_floats(addresses, points, stretch, col, is_spoilt);
        });
      }
      if (integers_ || epilogue_.is_direct()) return;
      for_stretches(first, count, [&](const Stretch& stretch) {
        for (Index y = 0, pixel = stretch.pixel; y < stretch.height; ++y, pixel += slides_[2].out) {
          epilogue_.finish(addresses, {pixel, stretch.width, first_col, end_col - first_col},
                           epilogue_.output_at(addresses, pixel, first_col), epilogue_.output_stride());
        }
      });
    });
  }

 private:
  struct Corner {
    Index image, y, x;
  };
  /// Tiles that share their rows, from tile `first` on, and the output pixels that they cover.
  struct Stretch {
    Index first, pixel, height, width;
  };

  /// Of all the ways to cut tiles and columns, takes the one that should end first. Tasks that share tiles each
  /// transform them, and those that share columns each fetch their weights.
  void divide_work() {
    const Index points = point_count(tile_), threads = device_->pool.threads(), strip = device_->routines.strip_rows;
    const Index blocks = ceil_div(cols_, kWinogradCols);
    // A task's transformed input should stay in the second-level cache, but large weights need many tiles to repay
    // their trip from memory.
    const bool heavy = 4 * points * words_ * cols_ > kHeavyBytes;
    const Index fitting = (heavy ? 512 << 10 : 192 << 10) / (4 * points * words_);
    const Index most = std::clamp<Index>(fitting / strip, heavy ? 32 / strip : 3, 8) * strip;
    const Index fewest = ceil_div(tiles_, most);
    Index best = INT64_MAX;
    for (Index tile_parts = fewest; tile_parts <= std::min(tiles_, fewest + threads); ++tile_parts) {
      for (Index col_parts = 1; col_parts <= std::min(blocks, threads); ++col_parts) {
        // In vector multiply-adds, for each point and channel.
        const Index tiles = ceil_div(tiles_, tile_parts), cols = ceil_div(blocks, col_parts) * kWinogradCols;
        const Index fetching = heavy ? 16 : 6;
        const Index task = 8 * tiles + cols * (std::max(tiles, fetching) + std::min(tiles, fetching) / 4);
        const Index time = ceil_div(tile_parts * col_parts, threads) * task;
        if (time >= best) continue;
        best = time;
        tile_parts_ = tile_parts;
        col_parts_ = col_parts;
      }
    }
  }

  Corner corner_of(Index tile) const {
    const Index row = tile / tiles_across_;
    return {row / tiles_down_, row % tiles_down_ * tile_, tile % tiles_across_ * tile_};
  }

  template <class Work>
  void for_stretches(Index tile, Index count, const Work& work) const {
    const Index height = slides_[1].out, width = slides_[2].out;
    for (const Index end = tile + count; tile < end; tile += count) {
      count = std::min(end - tile, tiles_across_ - tile % tiles_across_);
      const Corner at = corner_of(tile);
      work(Stretch{tile, (at.image * height + at.y) * width + at.x, std::min<Index>(tile_, height - at.y),
                   std::min(count * tile_, width - at.x)});
    }
  }

  /// `y` and `x` count from the start of the padding.
  const std::byte* input_pixel(const std::byte* in, Index image, Index y, Index x) const {
    y -= slides_[1].pad;
    x -= slides_[2].pad;
    const bool is_inside = y >= 0 && y < slides_[1].in && x >= 0 && x < slides_[2].in;
    return is_inside ? in + image * strides_[0] + y * strides_[1] + x * strides_[2] : padding_.data();
  }

  void transform_input(const std::byte* in, Index tile, float* points) const {
    const Corner at = corner_of(tile);
    WinogradInput input;
    input.channels = channels_;
    input.points = points;
    input.point_stride = input_stride_;
    const std::byte** pixel = input.pixels;
    for (Index y = at.y; y < at.y + tile_ + 2; ++y) {
      for (Index x = at.x; x < at.x + tile_ + 2; ++x) *pixel++ = input_pixel(in, at.image, y, x);
    }
    transforms_.input(input);
  }

  void multiply(const float* inputs, Index count, Index col, float* products) const {
    const Routines& routines = device_->routines;
    const Index strips = ceil_div(count, routines.strip_rows), point_bytes = 4 * words_ * kWinogradCols, run = 0;
    const Index points = point_count(tile_), fewest = count / strips, longer = count % strips;
    const Word word = !integers_ ? Word::kFloat : device_->set.vnni ? Word::kVnniShorts : Word::kShorts;
    const Multiply kernels[] = {routines.multiply(word, static_cast<int>(fewest)),
                                routines.multiply(word, static_cast<int>(fewest) + 1)};
    Strip strip = {.runs = &run,
                   .run_count = 1,
                   .run_words = words_,
                   .b = packed_ + col / kWinogradCols * points * point_bytes,
                   .cols = std::min(kWinogradCols, cols_ - col),
                   .out_stride = kWinogradCols,
                   .head = {.low = -HUGE_VALF, .high = HUGE_VALF},
                   .ahead_step = ceil_div(32 * routines.lanes, strips)};
    const Index share = point_bytes / strips;
    for (Index point = 0; point < points; ++point, strip.b += point_bytes) {
      const float* row = inputs + point * input_stride_;
      strip.out = products + point * product_stride_;
      for (Index s = 0; s < strips; ++s) {
        const Index rows = fewest + (s < longer ? 1 : 0);
        for (Index r = 0; r < rows; ++r, row += words_) strip.a[r] = reinterpret_cast<const std::byte*>(row);
        strip.ahead = strip.b + point_bytes + s * share;
        kernels[rows - fewest](strip);
        strip.out += rows * kWinogradCols;
      }
    }
  }

  /// A NaN or an infinity in a tile's input reaches every column of some point, so one column tells.
  bool are_finite(const float* products, Index tiles) const {
    bool finite = true;
    for (Index point = 0; point < point_count(tile_); ++point, products += product_stride_) {
      for (Index tile = 0; tile < tiles; ++tile) finite &= std::isfinite(products[tile * kWinogradCols]);
    }
    return finite;
  }

  /// The transforms would spread a NaN or an infinity over the whole tile, so this takes one window at a time.
  void output_directly(const Addresses& addresses, Index tile, Index col) const {
    const Corner at = corner_of(tile);
    const Index cols = std::min(kWinogradCols, cols_ - col), depth = 9 * channels_;
    const Tensor filters =
        Tensor::copy_of({address(weights_) + col * depth * bytes_of(weights_.dtype), weights_.dtype, {cols, depth}})
            .cast(DType::kFloat32);
    std::vector<float> window(depth);
    alignas(64) float sums[kWinogradCols] = {};
    for (Index y = at.y; y < std::min(at.y + tile_, slides_[1].out); ++y) {
      for (Index x = at.x; x < std::min(at.x + tile_, slides_[2].out); ++x) {
        for (Index tap = 0; tap < 9; ++tap) {
          const std::byte* pixel = input_pixel(address(addresses.inputs[0]), at.image, y + tap / 3, x + tap % 3);
          std::memcpy(&window[tap * channels_], pixel, 4 * channels_);
        }
        const bool has_nan = std::ranges::any_of(window, [](float element) { return std::isnan(element); });
        for (Index c = 0; c < cols; ++c) {
          sums[c] = has_nan
                        ? NAN
                        : std::transform_reduce(window.begin(), window.end(), filters.as<float>() + c * depth, 0.0F);
        }
        const Index pixel = (at.image * slides_[1].out + y) * slides_[2].out + x;
        device_->routines.finish(epilogue_.head_at(addresses, pixel, col),
                                 {Sums::kAsTheyAre, sums, kWinogradCols, 1, 0, cols,
                                  epilogue_.output_at(addresses, pixel, col), epilogue_.output_stride()});
      }
    }
  }

  void output_floats(const Addresses& addresses, const float* points, const Stretch& stretch, Index col,
                     bool may_be_spoilt) const {
    Head head = epilogue_.head();
    for (Index x = 0; x < stretch.width; x += tile_, points += kWinogradCols) {
      if (may_be_spoilt && !are_finite(points, 1)) {
        output_directly(addresses, stretch.first + x / tile_, col);
        continue;
      }
      epilogue_.place_head(head, addresses, stretch.pixel + x, col);
      transforms_.output({points, product_stride_, std::min(kWinogradCols, cols_ - col), stretch.height,
                          std::min<Index>(tile_, stretch.width - x), slides_[2].out,
                          epilogue_.output_at(addresses, stretch.pixel + x, col), epilogue_.output_stride(), &head});
    }
  }

  void output_integers(const Addresses& addresses, const float* points, const Stretch& stretch, Index col,
                       float* sums) const {
    const Index cols = std::min(kWinogradCols, cols_ - col);
    for (Index x = 0; x < stretch.width; x += tile_, points += kWinogradCols) {
      transforms_.output({points, product_stride_, cols, stretch.height, std::min<Index>(tile_, stretch.width - x),
                          stretch.width, sums + x * kWinogradCols, kWinogradCols, nullptr});
    }
    const bool direct = epilogue_.is_direct();
    Head head = epilogue_.head();
    for (Index y = 0; y < stretch.height; ++y, sums += stretch.width * kWinogradCols) {
      const Index pixel = stretch.pixel + y * slides_[2].out;
      epilogue_.place_head(head, addresses, pixel, col);
      device_->routines.finish(head, {Sums::kAsTheyAre, sums, kWinogradCols, stretch.width, 0, cols,
                                      direct ? epilogue_.output_at(addresses, pixel, col) : sums,
                                      direct ? epilogue_.output_stride() : kWinogradCols});
      if (!direct) epilogue_.finish(addresses, {pixel, stretch.width, col, cols}, sums, kWinogradCols);
    }
  }

  Device* device_;
  const std::byte* packed_;
  TensorView weights_;
  int tile_;
  bool integers_;
  WinogradTransforms transforms_;
  Epilogue epilogue_;
  std::vector<Slide> slides_;
  Ints strides_;
  Index channels_, words_, cols_, tiles_down_, tiles_across_, tiles_;
  std::vector<std::byte> padding_;
  Index tile_parts_ = 1, col_parts_ = 1, input_stride_ = 0, product_stride_ = 0;
  Workspace::Part inputs_, products_, sums_;
};

}  // namespace

bool suits_winograd(const Product& product, const Operand& output, Index lanes) {
  return product.left_type() == DType::kFloat32 && is_plain_3x3(product, lanes) && output.dtype() == DType::kFloat32 &&
         output.has_dense_rows() &&
         output.reshaped({output.shape[0] * output.shape[1] * output.shape[2], output.shape[3]}).has_value();
}

int integer_winograd_tile(const Product& product, const Device& device, const Ints& out) {
  if (device.set.amx || device.set.sdot || product.right.dtype() != DType::kInt8 ||
      !is_plain_3x3(product, device.routines.lanes))
    return 0;
  const Index channels = channels_of(product);
  if (channels % 2 != 0 || channels > 1 << 16 || element_count(out) == 0) return 0;
  // In multiply-adds of shorts, for each input and output channel.
  const double direct = 9.0 * static_cast<double>(out[0] * out[1] * out[2]) * (device.set.vnni ? 0.5 : 0.85);
  const auto cost = [&](int tile) {
    const auto tiles = static_cast<double>(out[0] * ceil_div(out[1], tile) * ceil_div(out[2], tile));
    const double fetching = winograd_weight_bytes(product, tile) > kHeavyBytes ? 12 : 4;
    const double transforms = 4.0 / static_cast<double>(out[3]) + 10.0 / static_cast<double>(channels);
    return static_cast<double>(point_count(tile)) * (std::max(tiles, fetching) + fetching / 4 + tiles * transforms);
  };
  if (std::min(cost(2), cost(4)) > 0.75 * direct) return 0;
  const Index bound = bound_on_sums(*product.weights);
  if (cost(4) < cost(2) && bound <= 1 << 25) return 4;
  return cost(2) <= 0.75 * direct && bound <= 1 << 29 ? 2 : 0;
}

std::size_t winograd_weight_bytes(const Product& product, int tile) {
  const Index cols = round_up(product.weights->shape[1], kWinogradCols);
  return static_cast<std::size_t>(4 * point_count(tile) * cols * words_of(product));
}

void pack_winograd(Device& device, const Product& product, int tile, std::byte* packed) {
  const TensorView& weights = *product.weights;
  const PanelLayout all = {.routines = &device.routines,
                           .word = is_8bit(weights.dtype) ? Word::kShorts : Word::kFloat,
                           .cols = weights.shape[1],
                           .taps = 9,
                           .depth = channels_of(product)};
  const Index width = all.panel_cols(), size = bytes_of(weights.dtype), col_bytes = weights.shape[2] * size;
  const Index words = all.tap_words(), point_stride = words * kWinogradCols;
  const WinogradTransforms transforms = transforms_for(device, product, tile);
  std::vector<float> taps(static_cast<std::size_t>(device.pool.threads() * all.words() * width));
  device.pool.run(all.panels(), [&](Index panel, int thread) {
    const Index col = panel * width;
    PanelLayout one = all;
    one.cols = std::min(width, all.cols - col);
    float* own = taps.data() + thread * all.words() * width;
    one.pack({address(weights) + col * col_bytes, weights.dtype, col_bytes, size}, 0,
             reinterpret_cast<std::byte*>(own));
    float* block = reinterpret_cast<float*>(packed) + col / kWinogradCols * point_count(tile) * point_stride;
    transforms.filters(own, words * width, block + col % kWinogradCols * words, point_stride);
  });
}

Runner plan_winograd(Device& device, const Product& product, int tile, const std::byte* packed, const Arguments& shapes,
                     const Bindings& symbols) {
  Workspace workspace(device);
  WinogradConv conv(device, product, tile, packed, shapes, symbols, workspace);
  return {std::move(conv), workspace.bytes()};
}

}  // namespace kiln::cpu
