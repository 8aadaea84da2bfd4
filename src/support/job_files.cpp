#include "support/job_files.hpp"

#include <sys/stat.h>

#include <filesystem>
#include <utility>

#include "support/files.hpp"
#include "support/format.hpp"

namespace kiln {
namespace {

FileVersion version_in(const struct stat& status) {
  constexpr std::uint64_t kNanoseconds = 1'000'000'000;
  return {{status.st_dev, status.st_ino},
          static_cast<std::size_t>(status.st_size),
          static_cast<std::int64_t>(status.st_mtim.tv_sec * kNanoseconds + status.st_mtim.tv_nsec)};
}

[[noreturn]] void refuse_overwriting(const std::string& path) {
  refuse("cannot write '{}': this call also reads it; name another file", printable(path));
}

}  // namespace

std::optional<FileVersion> FileVersion::of(const std::string& path) {
  struct stat status{};
  return ::stat(path.c_str(), &status) == 0 ? std::optional(version_in(status)) : std::nullopt;
}

FileVersion FileVersion::of(int descriptor) {
  struct stat status{};
  ::fstat(descriptor, &status);
  return version_in(status);
}

JobFiles::JobFiles() : outer_(std::exchange(innermost_job(), this)) {}
JobFiles::~JobFiles() { innermost_job() = outer_; }

void JobFiles::note_read(const std::string& path) {
  const auto version = innermost_job() ? FileVersion::of(path) : std::nullopt;
  if (!version) return;
  for (JobFiles* job = innermost_job(); job; job = job->outer_) {
    for (const Output& output : job->outputs_) {
      if (output.version && output.version->identity == version->identity) refuse_overwriting(output.path);
    }
    job->reads_.try_emplace(version->identity, Read{path, *version});
  }
}

void JobFiles::forget_read(const std::string& path) {
  const auto version = FileVersion::of(path);
  for (JobFiles* job = innermost_job(); version && job; job = job->outer_) job->reads_.erase(version->identity);
}

void JobFiles::check_not_read(const std::string& path) {
  const auto version = FileVersion::of(path);
  for (const JobFiles* job = innermost_job(); version && job; job = job->outer_) {
    const auto read = job->reads_.find(version->identity);
    if (read == job->reads_.end()) continue;
    // The inode of a deleted file may have been given to a new one.
    const auto now = FileVersion::of(read->second.path);
    if (now && now->identity == version->identity) refuse_overwriting(path);
  }
}

void JobFiles::will_write(const std::string& path) {
  if (!innermost_job()) return;
  check_not_read(path);
  std::error_code unresolved;
  const std::string resolved =
      std::filesystem::weakly_canonical(std::filesystem::absolute(path, unresolved), unresolved);
  for (const JobFiles* job = innermost_job(); job && !unresolved; job = job->outer_) {
    for (const Output& output : job->outputs_) {
      if (output.resolved == resolved) refuse("cannot write two things to '{}'; name another file", printable(path));
    }
  }
  innermost_job()->outputs_.push_back({path, resolved, FileVersion::of(path)});
}

void JobFiles::check_consistent() const {
  if (reads_.size() < 2) return;
  for (const auto& [identity, read] : reads_) {
    if (FileVersion::of(read.path) != read.version) refuse_changed_file(read.path);
  }
}

void check_writable(const std::string& path) {
  JobFiles::will_write(path);
  const AtomicFile trial(path);
}

}  // namespace kiln
