// ArgReduce: the index of a row's least element, or with kLargest its largest. With kLast, ties go to the last one.
#pragma once

#include "ops/rows/row.cuh"

template <class C>
struct ArgReduce : Bounds<RowTeam<C>::kThreads> {
  using Real = Wide<typename C::T>;
  static constexpr int kRows = Row<C>::kRows;

  struct Candidate {
    Real value;
    int index;  // Negative for none.
  };

  static DEV bool beats(Real a, Real b) { return (C::kLargest ? a > b : a < b) || (a != a && b == b); }

  static DEV Candidate better(Candidate a, Candidate b) {
    if (a.index < 0 || b.index < 0) return a.index < 0 ? b : a;
    if (beats(a.value, b.value) || beats(b.value, a.value)) return beats(a.value, b.value) ? a : b;
    return (a.index > b.index) == C::kLast ? a : b;
  }

  static DEV void run(const C& p) {
    Row<C> row(p);
    p.begin();
    row.read();
    Extras<C, kRows> extras;
    p.fetch(row.index, extras);
    Candidate best[kRows];
    row.reduce(
        best, Candidate{0, -1}, [](Real x, int, int column) { return Candidate{x, column}; },
        [](Candidate a, Candidate b) { return better(a, b); });
    i64 indices[kRows];
    UNROLL
    for (int r = 0; r < kRows; ++r) indices[r] = max(best[r].index, 0);
    if (row.exists && row.lane == 0) p.write(row.index, extras, indices);
  }
};
