#include "support/fork.hpp"

#include <pthread.h>

namespace kiln {

unsigned fork_depth() {
  // Changes only in a new child, which has one thread.
  static unsigned depth = 0;
  [[maybe_unused]] static const int registered = ::pthread_atfork(nullptr, nullptr, [] { ++depth; });
  return depth;
}

}  // namespace kiln
