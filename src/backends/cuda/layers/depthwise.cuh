// A convolution with one filter a channel. A thread makes TILE_Y by TILE_X pixels of WIDTH channels, so each input that
// it loads serves several taps. WEIGHTS are [KERNEL_Y, KERNEL_X, CHANNELS], already of type Sum.

KERNEL(depthwise, 128) {
  constexpr int kSpanY = (TILE_Y - 1) * STRIDE_Y + (KERNEL_Y - 1) * DILATION_Y + 1;
  constexpr int kSpanX = (TILE_X - 1) * STRIDE_X + (KERNEL_X - 1) * DILATION_X + 1;
  constexpr bool kSmall = TILE_Y * TILE_X * WIDTH <= 16, kFewTaps = KERNEL_Y * KERNEL_X * WIDTH <= 100;
  const Axis axes[] = AXES;
  const u32 vectors = CHANNELS / WIDTH, across = divide_up(axes[1].out, TILE_X), down = divide_up(axes[0].out, TILE_Y);
  const u32 tile = thread_index() / vectors;
  const int channel = thread_index() % vectors * WIDTH, image = tile / across / down;
  const int left = tile % across * TILE_X, top = tile / across % down * TILE_Y;
  const auto result_at = [&](int y, int x) {
    return ((image * axes[0].out + min(top + y, axes[0].out - 1)) * axes[1].out + min(left + x, axes[1].out - 1)) *
               CHANNELS +
           channel;
  };
  Sum weights[KERNEL_Y][KERNEL_X][WIDTH];
  const auto load_weights = [&](int ky) INLINED {
    UNROLL
    for (int kx = 0; kx < KERNEL_X; ++kx)
      load<WIDTH>(WEIGHTS + (ky * KERNEL_X + kx) * CHANNELS + channel, weights[ky][kx]);
  };
  // With few threads only latency counts, and weights may be read while the previous kernel still runs.
  if constexpr (kSmall && kFewTaps) {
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
    if (!(kSmall && kFewTaps) && row % DILATION_Y == 0 && row / DILATION_Y < KERNEL_Y) load_weights(row / DILATION_Y);
    // The compiler drops the loads that no tap uses.
    Sum pixels[kSpanX][WIDTH];
    UNROLL
    for (int column = 0; column < kSpanX; ++column) {
      Vec<T, WIDTH> raw;
      fill<WIDTH>(raw.at, convert<T>(PAD_VALUE));
      if (u32(first_y + row) < u32(axes[0].in) && u32(first_x + column) < u32(axes[1].in)) {
        raw = load_raw<WIDTH>(corner + (row * axes[0].pitch + column * axes[1].pitch));
      }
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
