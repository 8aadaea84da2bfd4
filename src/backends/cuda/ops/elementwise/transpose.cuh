// As elementwise.cuh, for a result [..., ROWS, COLUMNS] whose input lies along ROWS. A tile passes through shared
// memory, so that both the reads and the writes of a warp are neighbours.

KERNEL(transpose, THREADS) {
  constexpr int kTile = 32, kStep = THREADS / kTile;
  __shared__ Computed tile[kTile][kTile + 1];
  const u32 across = divide_up(COLUMNS, kTile), down = divide_up(ROWS, kTile);
  const int column = blockIdx.x % across * kTile, row = blockIdx.x / across % down * kTile;
  const int base = blockIdx.x / across / down * ROWS * COLUMNS;
  const int lane = threadIdx.x % kTile, warp = threadIdx.x / kTile;
  begin(p);
  UNROLL
  for (int j = 0; j < kTile; j += kStep) {
    READ(p, base + min(row + lane, ROWS - 1) * COLUMNS + min(column + warp + j, COLUMNS - 1), &tile[warp + j][lane]);
  }
  __syncthreads();
  UNROLL
  for (int j = 0; j < kTile; j += kStep) {
    if (row + warp + j >= ROWS || column + lane >= COLUMNS) continue;
    write(p, base + (row + warp + j) * COLUMNS + column + lane, Extras<1>{}, &tile[lane][warp + j]);
  }
}
