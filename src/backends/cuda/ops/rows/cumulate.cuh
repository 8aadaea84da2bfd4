// A running MERGE along the middle axis of [..., LENGTH, INNER]. LANES threads of one warp scan each of the ROWS rows.

KERNEL(cumulate, 128) {
  const u32 team = thread_index() / LANES, row = min(team, ROWS - 1);
  const int lane = threadIdx.x % LANES, base = row / INNER * LENGTH * INNER + row % INNER;
  begin(p);
  Total carried = IDENTITY;
  for (int start = 0; start < LENGTH; start += LANES) {
    const int step = min(start + lane, LENGTH - 1), i = base + (REVERSE ? LENGTH - 1 - step : step) * INNER;
    Wide<T> x;
    READ(p, i, &x);
    Total through = x, before = carried;
    if (LANES > 1) {
      UNROLL
      for (int distance = 1; distance < LANES; distance *= 2) {
        const Total earlier = __shfl_up_sync(~0u, through, distance, LANES);
        if (lane >= distance) through = MERGE(earlier, through);
      }
    }
    carried = through = MERGE(carried, through);
    if (LANES > 1) {
      const Total previous = __shfl_up_sync(~0u, through, 1, LANES);
      if (lane > 0) before = previous;
      carried = __shfl_sync(~0u, through, LANES - 1, LANES);
    }
    const Total result = EXCLUSIVE ? before : through;
    if (team < ROWS && start + lane < LENGTH) write(p, i, Extras<1>{}, &result);
  }
}
