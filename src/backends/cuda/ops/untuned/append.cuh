// Writes one part of an Append into its cache. The place is read from the device, so one graph serves every step.

KERNEL(append, THREADS) {
  begin(p);
  const u32 i = thread_index() * WIDTH;
  if (i >= COUNT) return;
  Wide<T> x[WIDTH];
  READ(p, i, x);
  // The bounds matter only for the tuner's made-up data.
  const int start = LAST_START - int(min(max(*SPARE, 0ll) * STRIDE, i64(LAST_START)));
  store<WIDTH>(CACHE + start + OFFSET(i), x);
}
