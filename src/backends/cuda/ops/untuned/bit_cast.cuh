// Copies COUNT elements bit for bit.

KERNEL(bit_cast, THREADS) {
  begin(p);
  if (thread_index() < COUNT) RESULT[thread_index()] = reinterpret_cast<const T*>(SOURCE)[thread_index()];
}
