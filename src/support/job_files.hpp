// Keeps what a job writes off the files that it reads.
#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace kiln {

/// Which file a name leads to, and what tells that it has been written.
struct FileVersion {
  struct Identity {
    std::uint64_t device = 0, inode = 0;
    auto operator<=>(const Identity&) const = default;
  };
  Identity identity;
  std::size_t size = 0;
  std::int64_t modified_ns = 0;

  static std::optional<FileVersion> of(const std::string& path);
  static FileVersion of(int descriptor);
  bool operator==(const FileVersion&) const = default;
};

/// While it lives, this thread's reads and writes of files are one job, such as a build or a command. A job that starts
/// within another is part of it. The static members do nothing outside a job.
class JobFiles {
 public:
  JobFiles();
  JobFiles(const JobFiles&) = delete;
  JobFiles& operator=(const JobFiles&) = delete;
  ~JobFiles();

  /// Refuses a file that the job is going to write.
  static void note_read(const std::string& path);
  /// Lets the job replace a file that it has read, as a refit in place does.
  static void forget_read(const std::string& path);
  /// Refuses a file that the job has read.
  static void check_not_read(const std::string& path);
  /// Names an output before the long work, so that a clash with a later read or another output is refused early.
  static void will_write(const std::string& path);

  /// Refuses files that have been saved again since this job read them: they may not belong together.
  void check_consistent() const;

 private:
  struct Read {
    std::string path;
    FileVersion version;
  };
  struct Output {
    std::string path, resolved;
    std::optional<FileVersion> version;
  };

  JobFiles* outer_;
  std::map<FileVersion::Identity, Read> reads_;
  std::vector<Output> outputs_;
};

/// This thread's, or null. The library defines it, so that the command's own copy of this folder shares it.
JobFiles*& innermost_job();

/// Before a long job, refuses an output that cannot be written or that the job reads, now or later.
void check_writable(const std::string& path);

}  // namespace kiln
