// A product without tiles: a team of threads makes WIDTH neighbouring results. It suits a few rows or narrow groups,
// and takes every element type.
#define TEAM WARPS_M
#define ACROSS 1
#define CLUSTER 1
#include "device/team.cuh"

KERNEL(product, kThreads) {
  constexpr int kDepth = B_ALONG_N ? 1 : smaller(A_WIDTH, B_WIDTH);
  const u32 teams = BATCHES * M * (N / WIDTH);
  const Piece piece(p, min(team_index(), teams - 1), M, N / WIDTH);
  const Geometry geometry(p, piece.batch);
  const Geometry::Row row = geometry.a_row(piece.row);
  const int n = piece.column * WIDTH, result = geometry.result_row(piece.row);
  begin(p);
  Extras<WIDTH> extras;
  fetch(p, max(result, 0) + n, extras);
  Sum sums[WIDTH] = {};
#pragma unroll 2
  for (int k = team_lane() * kDepth; k < K; k += TEAM * kDepth) {
    const Geometry::Tap tap = geometry.tap(k);
    if (TRANSPOSED && !tap.exists) continue;
    Wide<A> a[kDepth];
    fill<kDepth>(a, PAD_VALUE);
    if (geometry.inside(row, tap)) load<kDepth>(A_DATA + (row.offset + tap.a), a);
    UNROLL
    for (int j = 0; j < WIDTH; ++j) {
      Wide<B> b[kDepth];
#ifdef B_DECODE
      B_DECODE_NARROW(p, geometry.b_row(n + j) + tap.b, b);
#else
      load<kDepth>(B_DATA + (geometry.b_row(n + j) + tap.b), b);
#endif
      UNROLL
      for (int e = 0; e < kDepth; ++e) sums[j] = fn_add(sums[j], fn_mul(Sum(a[e]), Sum(b[e])));
    }
  }
  team_merge(sums, Sum(0), [](Sum x, Sum y) { return fn_add(x, y); });
  if (team_lane() == 0 && team_index() < teams && result >= 0) write(p, result + n, extras, sums);
}
