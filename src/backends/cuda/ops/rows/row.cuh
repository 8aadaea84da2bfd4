// A team's view of its row: the LENGTH elements that are reduced together. A thread reads vectors of WIDTH, which lie
// ALONG the row, or else hold one element from each of WIDTH rows. It keeps its first KEEP vectors in registers.
#pragma once

#include "device/team.cuh"

constexpr int kRows = ALONG ? 1 : WIDTH, kStep = ALONG ? WIDTH : 1;

struct Row {
  const Params& p;
  const int index, lane;  // `index` counts kept elements.
  const bool exists;
  const int base;
  Wide<T> kept[KEEP + 1][WIDTH];

  /// A team beyond the last row repeats that one, as it takes part in shuffles.
  DEV explicit Row(const Params& params)
      : p(params),
        index(min(team_index() * kRows, ROWS - kRows)),
        lane(team_lane()),
        exists(team_index() * kRows < ROWS),
        base(ROW_OFFSET(index)) {}

  DEV int column(int turn) const { return (lane + turn * kLanes) * kStep; }
  /// The tensor's index of the vector of one turn, or of the last one if that is beyond the row.
  DEV int at(int turn) const { return base + COLUMN_OFFSET(min(column(turn), LENGTH - kStep)); }

  DEV void read() {
    if (LENGTH == 0) return;
    UNROLL
    for (int turn = 0; turn < KEEP; ++turn) READ(p, at(turn), kept[turn]);
  }

  /// Calls `visit(turn, values)` on each of the thread's vectors that are not kept.
  template <class Visit>
  DEV void each_further(Visit visit) {
    if (LENGTH <= KEEP * kLanes * kStep) return;
    constexpr int kTogether = 4;
    NO_UNROLL
    for (int turn = KEEP; column(turn) < LENGTH; turn += kTogether) {
      Wide<T> values[kTogether][WIDTH];
      UNROLL
      for (int j = 0; j < kTogether; ++j) READ(p, at(turn + j), values[j]);
      UNROLL
      for (int j = 0; j < kTogether; ++j) {
        if (column(turn + j) < LENGTH) visit(turn + j, values[j]);
      }
    }
  }

  /// Sets each row's total to the merge of `term(element, row, column)` over the row.
  template <class Total, class Term, class Merge>
  DEV void reduce(Total (&totals)[kRows], Total identity, Term term, Merge merge) {
    fill<kRows>(totals, identity);
    const auto visit = [&](int turn, const Wide<T>* values) INLINED {
      UNROLL
      for (int j = 0; j < WIDTH; ++j) {
        totals[j % kRows] = merge(totals[j % kRows], term(values[j], j % kRows, column(turn) + j % kStep));
      }
    };
    UNROLL
    for (int turn = 0; turn < KEEP; ++turn) {
      if (column(turn) < LENGTH) visit(turn, kept[turn]);
    }
    each_further(visit);
    team_merge(totals, identity, merge);
  }

  /// Writes `result(element, row)` for every element, after `statistics()`, during which the extras are on their way.
  template <class Statistics, class Result>
  DEV void transform(Statistics statistics, Result result) {
    Extras<WIDTH> extras[KEEP + 1];
    UNROLL
    for (int turn = 0; turn < KEEP; ++turn) fetch(p, at(turn), extras[turn]);
    statistics();
    if (!exists) return;
    const auto finish = [&](int turn, Wide<T>* values, const Extras<WIDTH>& fetched) INLINED {
      UNROLL
      for (int j = 0; j < WIDTH; ++j) values[j] = result(values[j], j % kRows);
      write(p, at(turn), fetched, values);
    };
    UNROLL
    for (int turn = 0; turn < KEEP; ++turn) {
      if (column(turn) < LENGTH) finish(turn, kept[turn], extras[turn]);
    }
    each_further([&](int turn, Wide<T>* values) INLINED {
      fetch(p, at(turn), extras[KEEP]);
      finish(turn, values, extras[KEEP]);
    });
  }
};

struct Add {
  template <class X>
  DEV X operator()(X a, X b) const {
    return fn_add(a, b);
  }
};
