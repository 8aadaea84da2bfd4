// Reduce, with `merge` over values of type Total.
#pragma once

#include "ops/rows/row.cuh"

template <class C>
struct Reduce : Bounds<RowTeam<C>::kThreads> {
  using Total = typename C::Total;

  static DEV void run(const C& p) {
    Row<C> row(p);
    p.begin();
    row.read();
    Extras<C, Row<C>::kRows> extras;
    p.fetch(row.index, extras);
    Total totals[Row<C>::kRows];
    row.reduce(
        totals, C::identity(), [](Wide<typename C::T> x, int, int) { return Total(x); },
        [](Total a, Total b) { return C::merge(a, b); });
    UNROLL
    for (Total& total : totals) total = C::kMean ? fn_div(total, Total(p.length())) : total;
    if (row.exists && row.lane == 0) p.write(row.index, extras, totals);
  }
};
