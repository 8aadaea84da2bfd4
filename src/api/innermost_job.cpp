#include "support/job_files.hpp"

namespace kiln {

// By thread rather than passed along, so that no reader can open a file without the job seeing it.
JobFiles*& innermost_job() {
  thread_local JobFiles* job = nullptr;
  return job;
}

}  // namespace kiln
