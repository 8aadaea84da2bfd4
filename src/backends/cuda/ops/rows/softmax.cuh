// Softmax, or with LOG its logarithm.
#include "ops/rows/row.cuh"

KERNEL(softmax, kThreads) {
  using Real = Wide<T>;
  Row row(p);
  begin(p);
  row.read();
  Real peak[kRows], sum[kRows];
  const auto power = [&](Real x, int r) -> Real { return kIsHalf<T> ? quick_exp(x - peak[r]) : exp(x - peak[r]); };
  row.transform(
      [&]() INLINED {
        row.reduce(
            peak, lowest<Real>(), [](Real x, int, int) { return x; }, [](Real a, Real b) { return fn_max(a, b); });
        row.reduce(sum, Real(0), [&](Real x, int r, int) { return power(x, r); }, Add());
        UNROLL
        for (Real& total : sum) total = LOG ? log(total) : 1 / total;
      },
      [&](Real x, int r) { return LOG ? x - peak[r] - sum[r] : power(x, r) * sum[r]; });
}
