// Norm. The variance is that of the centred values, which stays accurate when the mean is large.
#pragma once

#include "ops/rows/row.cuh"

template <class C>
struct Normalize : Bounds<RowTeam<C>::kThreads> {
  using Real = Wide<typename C::T>;
  static constexpr int kRows = Row<C>::kRows;

  static DEV void run(const C& p) {
    Row<C> row(p);
    if (C::kSkipsRows && !__syncthreads_or(row.exists)) return;
    p.begin();
    row.read();
    Real mean[kRows] = {}, factor[kRows];
    const Real share = Real(1) / p.length();
    row.transform(
        [&]() INLINED {
          if (!C::kRms) row.reduce(mean, Real(0), [](Real x, int, int) { return x; }, Add());
          UNROLL
          for (Real& sum : mean) sum *= share;
          row.reduce(factor, Real(0), [&](Real x, int r, int) { return (x - mean[r]) * (x - mean[r]); }, Add());
          UNROLL
          for (Real& sum : factor) sum = rsqrt(sum * share + Real(C::kEpsilon));
        },
        [&](Real x, int r) { return (x - mean[r]) * factor[r]; });
  }
};
