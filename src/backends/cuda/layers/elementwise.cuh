// Writes what the reader READ gives: COUNT elements, TURNS vectors of WIDTH a thread.

KERNEL(elementwise, THREADS) {
  const u32 first = (blockIdx.x * TURNS * THREADS + threadIdx.x) * WIDTH;
  begin(p);
  if (first >= COUNT) return;
  Computed x[TURNS][WIDTH];
  UNROLL
  for (int turn = 0; turn < TURNS; ++turn) {
    const u32 i = first + turn * THREADS * WIDTH;
    READ(p, turn == 0 || i < COUNT ? i : first, x[turn]);
  }
  UNROLL
  for (int turn = 0; turn < TURNS; ++turn) {
    const u32 i = first + turn * THREADS * WIDTH;
    if (i < COUNT) write(p, i, Extras<WIDTH>{}, x[turn]);
  }
}
