#pragma once

#include "device/team.cuh"
#include "ops/gemm/product_geometry.cuh"

/// A product without tiles: a team of threads makes kWidth neighbouring results. It suits a few rows or narrow groups,
/// and takes every element type.
template <class C, int kTeam>
struct DotProducts : Bounds<Team<kTeam>::kThreads> {
  using Dot = Team<kTeam>;
  using Sum = typename C::Sum;

  static DEV void run(const C& p) {
    constexpr int kDepth = C::kBAlongN ? 1 : smaller(C::kAWidth, C::kBWidth);
    const u32 teams = p.batches() * p.m() * (p.n() / C::kWidth);
    const WorkItem item(p, min(Dot::index(), teams - 1), p.m(), p.n() / C::kWidth);
    const Geometry<C> geometry(p, item.batch);
    const auto row = geometry.a_row(item.row);
    const int n = item.column * C::kWidth, result = geometry.result_row(item.row);
    p.begin();
    Extras<C, C::kWidth> extras;
    p.fetch(max(result, 0) + n, extras);
    Sum sums[C::kWidth] = {};
#pragma unroll 2
    for (int k = Dot::lane() * kDepth; k < p.k(); k += kTeam * kDepth) {
      const auto tap = geometry.tap(k);
      if (C::kTransposed && !tap.exists) continue;
      Wide<typename C::A> a[kDepth];
      fill<kDepth>(a, C::kPadValue);
      if (geometry.inside(row, tap)) load<kDepth>(p.a() + (row.offset + tap.a), a);
      UNROLL
      for (int j = 0; j < C::kWidth; ++j) {
        Wide<typename C::B> b[kDepth];
        if constexpr (C::kDecodesB) {
          p.read_b_narrow(geometry.b_row(n + j) + tap.b, b);
        } else {
          load<kDepth>(p.b() + (geometry.b_row(n + j) + tap.b), b);
        }
        UNROLL
        for (int e = 0; e < kDepth; ++e) sums[j] = fn_add(sums[j], fn_mul(Sum(a[e]), Sum(b[e])));
      }
    }
    Dot::merge_all(sums, Sum(0), [](Sum x, Sum y) { return fn_add(x, y); });
    if (Dot::lane() == 0 && Dot::index() < teams && result >= 0) p.write(result + n, extras, sums);
  }
};
