// Shared by the host and control.cuh.
#pragma once

namespace kiln::cuda {

constexpr int kCopyThreads = 256;

struct CopyParameters {
  char* to;
  const char* from;
  long long bytes;
  const long long* row;  ///< If not null, `to` is that many times `bytes` further on.
};

/// Sets the first condition of a graph to `*flag`, and the second, if any, to its opposite.
struct SteerParameters {
  unsigned long long conditions[2];
  long long condition_count;
  bool* flag;
  /// For a loop, which also ends at `end`. With `next_flag`, an iteration has just ended, and that becomes the flag.
  long long* iteration;
  long long end;
  const bool* next_flag;
};

}  // namespace kiln::cuda
