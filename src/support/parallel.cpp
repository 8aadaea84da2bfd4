#include "support/parallel.hpp"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <exception>
#include <thread>
#include <vector>

namespace kiln {

void for_each_in_parallel(std::size_t count, const std::function<void(std::size_t)>& work,
                          const std::function<void(double)>& progress) {
  cpu_set_t usable;
  const std::size_t cores = sched_getaffinity(0, sizeof usable, &usable) == 0 ? CPU_COUNT(&usable) : 1;
  std::vector<std::exception_ptr> errors(std::min(count, cores));
  std::atomic<std::size_t> next = 0;
  const auto drain = [&](std::size_t worker) {
    try {
      for (std::size_t i = next++; i < count; i = next++) {
        if (worker == 0 && progress) progress(static_cast<double>(i) / static_cast<double>(count));
        work(i);
      }
    } catch (...) {
      errors[worker] = std::current_exception();
      next = count;
    }
  };
  {
    std::vector<std::jthread> helpers;
    for (std::size_t worker = 1; worker < errors.size(); ++worker) helpers.emplace_back(drain, worker);
    if (count) drain(0);
  }
  for (const std::exception_ptr& error : errors) {
    if (error) std::rethrow_exception(error);
  }
}

}  // namespace kiln
