// Writes what the reader READ gives: COUNT elements, WIDTH a thread.

KERNEL(elementwise, THREADS) {
  begin(p);
  const u32 i = thread_index() * WIDTH;
  if (i >= COUNT) return;
  Computed x[WIDTH];
  READ(p, i, x);
  write(p, i, Extras<WIDTH>{}, x);
}
