// Norm. The variance is that of the centred values, which stays accurate when the mean is large.
#include "ops/rows/row.cuh"

KERNEL(normalize, kThreads) {
  using Real = Wide<T>;
  Row row(p);
  begin(p);
  row.read();
  Real mean[kRows] = {}, factor[kRows];
  const Real share = Real(1) / LENGTH;
  row.transform(
      [&]() INLINED {
        if (!RMS) row.reduce(mean, Real(0), [](Real x, int, int) { return x; }, Add());
        UNROLL
        for (Real& sum : mean) sum *= share;
        row.reduce(factor, Real(0), [&](Real x, int r, int) { return (x - mean[r]) * (x - mean[r]); }, Add());
        UNROLL
        for (Real& sum : factor) sum = rsqrt(sum * share + Real(EPSILON));
      },
      [&](Real x, int r) { return (x - mean[r]) * factor[r]; });
}
