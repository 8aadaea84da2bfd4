#include "backends/cpu/winograd.hpp"

#include <cmath>
#include <numeric>

namespace kiln::cpu {
namespace {

/// Weights are [block of output channels, point, panel, channel, column], the order in which they are read.
constexpr Index kWinogradCols = 2 * kMaxLanes;

Index point_count(int tile) { return (tile + 2) * (tile + 2); }

class WinogradConv {
 public:
  WinogradConv(Device& device, const Product& product, int tile, const std::byte* packed, const Arguments& shapes,
               const Bindings& symbols, Workspace& workspace)
      : device_(&device),
        packed_(packed),
        tile_(tile),
        epilogue_(device.routines, product.epilogue, DType::kFloat32, shapes.inputs, shapes.outputs[0],
                  Epilogue::Reach::kFloats),
        slides_(product.slides(shapes.inputs[0].shape, shapes.outputs[0].shape, symbols)),
        strides_(shapes.inputs[0].strides),
        channels_(shapes.inputs[0].shape[3]),
        cols_(shapes.outputs[0].shape[3]),
        tiles_down_(ceil_div(slides_[1].out, tile)),
        tiles_across_(ceil_div(slides_[2].out, tile)),
        tiles_(slides_[0].out * tiles_down_ * tiles_across_),
        zeros_(static_cast<std::size_t>(channels_)) {
    const Index points = point_count(tile), threads = device.pool.threads(), strip = device.routines.strip_rows;
    // A task's transformed input should stay in the second-level cache, but large weights need many tiles to repay
    // their trip from memory.
    const bool heavy = points * channels_ * cols_ * 4 > 1 << 20;
    const Index most = heavy ? 64 : std::clamp<Index>((192 << 10) / (4 * points * channels_) / strip, 3, 8) * strip;
    tile_parts_ = ceil_div(tiles_, most);
    if (tiles_ >= (heavy ? 4 : 2) * strip * threads) tile_parts_ = round_up(tile_parts_, threads);
    if (tile_parts_ % threads != 0)
      col_parts_ = std::min(ceil_div(cols_, kWinogradCols), threads / std::gcd(tile_parts_, threads));
    // An odd number of cache lines from one point to the next spreads them over the cache's sets.
    const Index part = ceil_div(tiles_, tile_parts_);
    input_stride_ = round_up(part * channels_, 32) + 16;
    product_stride_ = part * kWinogradCols + 16;
    inputs_ = workspace.per_thread(4 * points * input_stride_);
    products_ = workspace.per_thread(4 * points * product_stride_);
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
      for (Index i = 0; i < count; ++i)
        transform_input(arguments.inputs[0].as<float>(), first + i, inputs + i * channels_);
      for (Index col = first_col; col < end_col; col += kWinogradCols) {
        multiply(inputs, count, col, products);
        for (Index i = 0; i < count; ++i) transform_output(addresses, products + i * kWinogradCols, first + i, col);
      }
      if (!epilogue_.is_direct()) finish(addresses, first, first + count, first_col, end_col - first_col);
    });
  }

 private:
  struct Corner {
    Index image, y, x;
  };
  Corner corner_of(Index tile) const {
    const Index row = tile / tiles_across_;
    return {row / tiles_down_, row % tiles_down_ * tile_, tile % tiles_across_ * tile_};
  }
  Index pixel_of(const Corner& at) const { return (at.image * slides_[1].out + at.y) * slides_[2].out + at.x; }

  void transform_input(const float* in, Index tile, float* points) const {
    const Corner at = corner_of(tile);
    WinogradInput input;
    input.channels = channels_;
    input.points = points;
    input.point_stride = input_stride_;
    const float** pixel = input.pixels;
    const Index top = at.y - slides_[1].pad, left = at.x - slides_[2].pad, height = slides_[1].in,
                width = slides_[2].in;
    for (Index y = top; y < top + tile_ + 2; ++y) {
      const float* row = in + at.image * strides_[0] + y * strides_[1];
      for (Index x = left; x < left + tile_ + 2; ++x) {
        *pixel++ = y >= 0 && y < height && x >= 0 && x < width ? row + x * strides_[2] : zeros_.data();
      }
    }
    device_->routines.winograd_input(tile_, input);
  }

  void multiply(const float* inputs, Index count, Index col, float* products) const {
    const Routines& routines = device_->routines;
    const Index strips = ceil_div(count, routines.strip_rows), point_bytes = 4 * channels_ * kWinogradCols, run = 0;
    const Index points = point_count(tile_), fewest = count / strips, longer = count % strips;
    const Multiply kernels[] = {routines.multiply(Word::kFloat, static_cast<int>(fewest)),
                                routines.multiply(Word::kFloat, static_cast<int>(fewest) + 1)};
    Strip strip = {.runs = &run,
                   .run_count = 1,
                   .run_words = channels_,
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
        for (Index r = 0; r < rows; ++r, row += channels_) strip.a[r] = reinterpret_cast<const std::byte*>(row);
        strip.ahead = strip.b + point_bytes + s * share;
        kernels[rows - fewest](strip);
        strip.out += rows * kWinogradCols;
      }
    }
  }

  void transform_output(const Addresses& addresses, const float* points, Index tile, Index col) const {
    const Corner at = corner_of(tile);
    const Index pixel = pixel_of(at);
    device_->routines.winograd_output(tile_, {.points = points,
                                              .point_stride = product_stride_,
                                              .channels = std::min(kWinogradCols, cols_ - col),
                                              .height = std::min<Index>(tile_, slides_[1].out - at.y),
                                              .width = std::min<Index>(tile_, slides_[2].out - at.x),
                                              .image_width = slides_[2].out,
                                              .out = epilogue_.output_at(addresses, pixel, col),
                                              .out_stride = epilogue_.output_stride(),
                                              .head = epilogue_.head_at(addresses, pixel, col)});
  }

  /// Runs the epilogue's tail in place, on each stretch of tiles that share their rows.
  void finish(const Addresses& addresses, Index tile, Index end, Index col, Index cols) const {
    for (Index count = 0; tile < end; tile += count) {
      count = std::min(end - tile, tiles_across_ - tile % tiles_across_);
      const Corner at = corner_of(tile);
      for (Index y = at.y; y < std::min(at.y + tile_, slides_[1].out); ++y) {
        const Index pixel = pixel_of({at.image, y, at.x});
        epilogue_.finish(addresses, {pixel, std::min(count * tile_, slides_[2].out - at.x), col, cols},
                         epilogue_.output_at(addresses, pixel, col), epilogue_.output_stride());
      }
    }
  }

  Device* device_;
  const std::byte* packed_;
  int tile_;
  Epilogue epilogue_;
  std::vector<Slide> slides_;
  Ints strides_;
  Index channels_, cols_, tiles_down_, tiles_across_, tiles_;
  std::vector<float> zeros_;
  Index tile_parts_ = 1, col_parts_ = 1, input_stride_ = 0, product_stride_ = 0;
  Workspace::Part inputs_, products_;
};

}  // namespace

bool suits_winograd(const Product& product, const Operand& output, Index lanes) {
  if (!product.conv || !product.weights || product.groups != 1 || product.kernel != Ints{3, 3}) return false;
  const Window& window = product.conv->window;
  const Index cols = product.weights->shape[1], channels = product.weights->shape[2] / 9;
  return window.strides == Ints{1, 1} && window.dilations == Ints{1, 1} && channels >= kMaxLanes && cols % lanes == 0 &&
         product.left_type() == DType::kFloat32 && product.inputs[0].has_dense_rows() &&
         output.dtype() == DType::kFloat32 && output.has_dense_rows() &&
         output.reshaped({output.shape[0] * output.shape[1] * output.shape[2], cols}).has_value();
}

std::size_t winograd_weight_bytes(const Product& product, int tile) {
  const Ints& shape = product.weights->shape;
  return static_cast<std::size_t>(4 * point_count(tile) * round_up(shape[1], kWinogradCols) * (shape[2] / 9));
}

void pack_winograd(Device& device, const Product& product, int tile, std::byte* packed) {
  const TensorView& weights = *product.weights;
  const PanelLayout all = product.layout(device, weights.shape);
  const Index width = all.panel_cols(), size = bytes_of(weights.dtype), point_stride = all.depth * kWinogradCols;
  std::vector<float> taps(static_cast<std::size_t>(device.pool.threads() * all.words() * width));
  device.pool.run(all.panels(), [&](Index panel, int thread) {
    const Index col = panel * width;
    PanelLayout one = all;
    one.cols = std::min(width, all.cols - col);
    float* own = taps.data() + thread * all.words() * width;
    one.pack({address(weights) + col * all.words() * size, weights.dtype, all.words() * size, size}, 0,
             reinterpret_cast<std::byte*>(own));
    float* block = reinterpret_cast<float*>(packed) + col / kWinogradCols * point_count(tile) * point_stride;
    device.routines.winograd_filters(tile, own, all.depth * width, block + col % kWinogradCols * all.depth,
                                     point_stride);
  });
}

Runner plan_winograd(Device& device, const Product& product, int tile, const std::byte* packed, const Arguments& shapes,
                     const Bindings& symbols) {
  Workspace workspace(device);
  WinogradConv conv(device, product, tile, packed, shapes, symbols, workspace);
  return {std::move(conv), workspace.bytes()};
}

}  // namespace kiln::cpu
