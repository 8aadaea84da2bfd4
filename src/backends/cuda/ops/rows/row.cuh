// A team's view of its row: the `length` elements that are reduced together. A thread reads vectors of kWidth, which
// lie along the row if kAlong, and else hold one element from each of kWidth rows. It keeps its first kKeep vectors in
// registers.
#pragma once

#include "device/team.cuh"

template <class C>
using RowTeam = Team<C::kTeam, C::kAcross, C::kCluster>;

template <class C>
struct Row {
  using Real = Wide<typename C::T>;
  static constexpr int kWidth = C::kWidth, kKeep = C::kKeep, kLanes = RowTeam<C>::kLanes;
  static constexpr int kRows = C::kAlong ? 1 : kWidth, kStep = C::kAlong ? kWidth : 1;

  const C& p;
  const int index, lane;  // `index` counts kept elements.
  const bool exists;
  const int base;
  Real kept[kKeep + 1][kWidth];

  /// A team beyond the last row repeats that one, as it takes part in shuffles.
  DEV explicit Row(const C& params)
      : p(params),
        index(min(RowTeam<C>::index() * kRows, p.rows() - kRows)),
        lane(RowTeam<C>::lane()),
        exists(RowTeam<C>::index() * kRows < p.rows()),
        base(p.row_offset(index)) {}

  DEV int column(int turn) const { return (lane + turn * kLanes) * kStep; }
  /// The tensor's index of the vector of one turn, or of the last one if that is beyond the row.
  DEV int at(int turn) const { return base + p.column_offset(min(column(turn), p.length() - kStep)); }

  DEV void read() {
    if (p.length() == 0) return;
    UNROLL
    for (int turn = 0; turn < kKeep; ++turn) p.read(at(turn), kept[turn]);
  }

  /// Calls `visit(turn, values)` on each of the thread's vectors that are not kept.
  template <class Visit>
  DEV void each_further(Visit visit) {
    if (p.length() <= kKeep * kLanes * kStep) return;
    constexpr int kTogether = 4;
    NO_UNROLL
    for (int turn = kKeep; column(turn) < p.length(); turn += kTogether) {
      Real values[kTogether][kWidth];
      UNROLL
      for (int j = 0; j < kTogether; ++j) p.read(at(turn + j), values[j]);
      UNROLL
      for (int j = 0; j < kTogether; ++j) {
        if (column(turn + j) < p.length()) visit(turn + j, values[j]);
      }
    }
  }

  /// Sets each row's total to the merge of `term(element, row, column)` over the row.
  template <class Total, class Term, class Merge>
  DEV void reduce(Total (&totals)[kRows], Total identity, Term term, Merge merge) {
    fill<kRows>(totals, identity);
    const auto visit = [&](int turn, const Real* values) INLINED {
      UNROLL
      for (int j = 0; j < kWidth; ++j) {
        totals[j % kRows] = merge(totals[j % kRows], term(values[j], j % kRows, column(turn) + j % kStep));
      }
    };
    UNROLL
    for (int turn = 0; turn < kKeep; ++turn) {
      if (column(turn) < p.length()) visit(turn, kept[turn]);
    }
    each_further(visit);
    RowTeam<C>::merge_all(totals, identity, merge);
  }

  /// Writes `result(element, row)` for every element, after `statistics()`, during which the extras are on their way.
  template <class Statistics, class Result>
  DEV void transform(Statistics statistics, Result result) {
    Extras<C, kWidth> extras[kKeep + 1];
    UNROLL
    for (int turn = 0; turn < kKeep; ++turn) p.fetch(at(turn), extras[turn]);
    statistics();
    if (!exists) return;
    const auto finish = [&](int turn, Real* values, const Extras<C, kWidth>& fetched) INLINED {
      UNROLL
      for (int j = 0; j < kWidth; ++j) values[j] = result(values[j], j % kRows);
      p.write(at(turn), fetched, values);
    };
    UNROLL
    for (int turn = 0; turn < kKeep; ++turn) {
      if (column(turn) < p.length()) finish(turn, kept[turn], extras[turn]);
    }
    each_further([&](int turn, Real* values) INLINED {
      p.fetch(at(turn), extras[kKeep]);
      finish(turn, values, extras[kKeep]);
    });
  }
};

struct Add {
  template <class X>
  DEV X operator()(X a, X b) const {
    return fn_add(a, b);
  }
};
