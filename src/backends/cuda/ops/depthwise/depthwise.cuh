// A convolution with one filter a channel. A thread makes TILE_Y by TILE_X pixels of WIDTH channels, so each input that
// it loads serves several taps. WEIGHTS are [KERNEL_Y, KERNEL_X, CHANNELS], already of type Sum.
// With a GROUP, a block keeps to so many channels and holds their weights in shared memory, which suits large filters.

/// Chooses between whole words, as a choice for each element would take several instructions.
DEV Vec<T, WIDTH> load_or_pad(const T* from, bool inside) {
  Words<T, WIDTH> data;
  fill<WIDTH>(data.vec.at, convert<T>(PAD_VALUE));
  auto word = data.words[0];
  if (inside) word = *reinterpret_cast<const decltype(word)*>(from);
  data.words[0] = word;
  UNROLL
  for (int i = 0; i < data.kBytes / 4; ++i) asm("" : "+r"(data.pairs[i]));
  return data.vec;
}

// Asking for few resident blocks frees registers, so that more loads are in flight.
KERNEL(depthwise, 128, GROUP ? 4 : 0) {
  constexpr int kSpanY = (TILE_Y - 1) * STRIDE_Y + (KERNEL_Y - 1) * DILATION_Y + 1;
  constexpr int kSpanX = (TILE_X - 1) * STRIDE_X + (KERNEL_X - 1) * DILATION_X + 1;
  constexpr int kTaps = KERNEL_Y * KERNEL_X, kLanes = (GROUP ? GROUP : CHANNELS) / WIDTH;
  constexpr bool kSmall = TILE_Y * TILE_X * WIDTH <= 16, kEarlyWeights = kSmall && kTaps * WIDTH <= 100 && !GROUP;
  constexpr u32 kGroups = CHANNELS / WIDTH / kLanes;
  const Axis axes[] = AXES;
  const u32 across = divide_up(axes[1].out, TILE_X), down = divide_up(axes[0].out, TILE_Y);
  const u32 item = blockIdx.x / kGroups * 128 + threadIdx.x, tile = item / kLanes;
  const int first_channel = blockIdx.x % kGroups * GROUP, channel = first_channel + item % kLanes * WIDTH;
  const int image = tile / across / down;
  const int left = tile % across * TILE_X, top = tile / across % down * TILE_Y;
  const auto result_at = [&](int y, int x) {
    return ((image * axes[0].out + min(top + y, axes[0].out - 1)) * axes[1].out + min(left + x, axes[1].out - 1)) *
               CHANNELS +
           channel;
  };
#if GROUP
  __shared__ Vec<Sum, GROUP> filters[kTaps];
  for (int i = threadIdx.x * 4; i < kTaps * GROUP; i += 128 * 4) {
    store_raw(filters[0].at + i, load_raw<4>(WEIGHTS + i / GROUP * CHANNELS + first_channel + i % GROUP));
  }
  __syncthreads();
  const Sum* filter = filters[0].at + item % kLanes * WIDTH;
#else
  const Sum* filter = WEIGHTS + channel;
#endif
  Sum weights[KERNEL_Y][KERNEL_X][WIDTH];
  const auto load_weights = [&](int ky) INLINED {
    UNROLL
    for (int kx = 0; kx < KERNEL_X; ++kx) load<WIDTH>(filter + (ky * KERNEL_X + kx) * kLanes * WIDTH, weights[ky][kx]);
  };
  // With few threads only latency counts, and weights may be read while the previous kernel still runs.
  if constexpr (kEarlyWeights) {
    UNROLL
    for (int ky = 0; ky < KERNEL_Y; ++ky) load_weights(ky);
  }
  begin(p);
  if (image >= IMAGES) return;
  Extras<WIDTH> extras[TILE_Y][TILE_X];
  const auto fetch_row = [&](int y) INLINED {
    UNROLL
    for (int x = 0; x < TILE_X; ++x) fetch(p, result_at(y, x), extras[y][x]);
  };
  UNROLL
  for (int y = 0; y < (kSmall ? TILE_Y : 0); ++y) fetch_row(y);

  Sum sums[TILE_Y][TILE_X][WIDTH] = {};
  const int first_y = top * STRIDE_Y - axes[0].pad, first_x = left * STRIDE_X - axes[1].pad;
  const T* corner = INPUT + (image * IMAGE_STRIDE + first_y * axes[0].pitch + first_x * axes[1].pitch + channel);
  UNROLL
  for (int row = 0; row < kSpanY; ++row) {
    if (!kEarlyWeights && row % DILATION_Y == 0 && row / DILATION_Y < KERNEL_Y) load_weights(row / DILATION_Y);
    // The compiler drops the loads that no tap uses.
    Sum pixels[kSpanX][WIDTH];
    UNROLL
    for (int column = 0; column < kSpanX; ++column) {
      const bool inside = u32(first_y + row) < u32(axes[0].in) && u32(first_x + column) < u32(axes[1].in);
      const Vec<T, WIDTH> raw = load_or_pad(corner + (row * axes[0].pitch + column * axes[1].pitch), inside);
      UNROLL
      for (int j = 0; j < WIDTH; ++j) pixels[column][j] = widen(raw.at[j]);
    }
    UNROLL
    for (int y = 0; y < TILE_Y; ++y) {
      const int reach = row - y * STRIDE_Y, ky = reach / DILATION_Y;
      if (reach < 0 || reach % DILATION_Y != 0 || ky >= KERNEL_Y) continue;
      UNROLL
      for (int kx = 0; kx < KERNEL_X; ++kx) {
        UNROLL
        for (int e = 0; e < TILE_X * WIDTH; ++e) {
          sums[y][e / WIDTH][e % WIDTH] +=
              pixels[e / WIDTH * STRIDE_X + kx * DILATION_X][e % WIDTH] * weights[ky][kx][e % WIDTH];
        }
      }
    }
  }
  UNROLL
  for (int y = 0; y < TILE_Y; ++y) {
    if (!kSmall) fetch_row(y);
    UNROLL
    for (int x = 0; x < TILE_X; ++x) {
      if (top + y < axes[0].out && left + x < axes[1].out) write(p, result_at(y, x), extras[y][x], sums[y][x]);
    }
  }
}
