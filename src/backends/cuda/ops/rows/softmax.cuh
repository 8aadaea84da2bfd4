// Softmax, or with kLog its logarithm.
#pragma once

#include "ops/rows/row.cuh"

template <class C>
struct Softmax : Bounds<RowTeam<C>::kThreads> {
  using Real = Wide<typename C::T>;
  static constexpr int kRows = Row<C>::kRows;

  static DEV void run(const C& p) {
    Row<C> row(p);
    p.begin();
    row.read();
    Real peak[kRows], sum[kRows];
    const auto power = [&](Real x, int r) -> Real {
      return kIsHalf<typename C::T> ? quick_exp(x - peak[r]) : exp(x - peak[r]);
    };
    row.transform(
        [&]() INLINED {
          row.reduce(
              peak, lowest<Real>(), [](Real x, int, int) { return x; }, [](Real a, Real b) { return fn_max(a, b); });
          row.reduce(sum, Real(0), [&](Real x, int r, int) { return power(x, r); }, Add());
          UNROLL
          for (Real& total : sum) total = C::kLog ? log(total) : 1 / total;
        },
        [&](Real x, int r) { return C::kLog ? x - peak[r] - sum[r] : power(x, r) * sum[r]; });
  }
};
