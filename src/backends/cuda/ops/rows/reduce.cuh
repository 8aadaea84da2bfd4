// Reduce, with MERGE over values of type Total; or with LARGEST defined, ArgReduce.
#include "ops/rows/row.cuh"

#ifdef LARGEST
struct Candidate {
  Wide<T> value;
  int index;  // Negative for none.
};

DEV bool beats(Wide<T> a, Wide<T> b) { return (LARGEST ? a > b : a < b) || (a != a && b == b); }

DEV Candidate better(Candidate a, Candidate b) {
  if (a.index < 0 || b.index < 0) return a.index < 0 ? b : a;
  if (beats(a.value, b.value) || beats(b.value, a.value)) return beats(a.value, b.value) ? a : b;
  return (a.index > b.index) == LAST ? a : b;
}
#endif

KERNEL(reduce, kThreads) {
  Row row(p);
  begin(p);
  row.read();
  Extras<kRows> extras;
  fetch(p, row.index, extras);
  Total totals[kRows];
#ifdef LARGEST
  Candidate best[kRows];
  row.reduce(
      best, Candidate{0, -1}, [](Wide<T> x, int, int column) { return Candidate{x, column}; },
      [](Candidate a, Candidate b) { return better(a, b); });
  UNROLL
  for (int r = 0; r < kRows; ++r) totals[r] = max(best[r].index, 0);
#else
  row.reduce(
      totals, Total(IDENTITY), [](Wide<T> x, int, int) { return Total(x); },
      [](Total a, Total b) { return MERGE(a, b); });
  UNROLL
  for (Total& total : totals) total = MEAN ? fn_div(total, Total(LENGTH)) : total;
#endif
  if (row.exists && row.lane == 0) write(p, row.index, extras, totals);
}
