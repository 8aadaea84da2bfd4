#include "support/files.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <system_error>

#include "support/format.hpp"
#include "support/memory.hpp"

namespace kiln {
namespace {

namespace fs = std::filesystem;

std::string last_system_error() { return std::generic_category().message(errno); }

/// A fresh temporary name in the folder of `path`, for which the system call `claim` has succeeded.
template <class Claim>
std::string claim_name_beside(const std::string& path, const Claim& claim) {
  for (auto tag = std::chrono::steady_clock::now().time_since_epoch().count();; ++tag) {
    std::string name = format("{}/.kiln-{}-{:x}.tmp", parent_folder(path), ::getpid(), tag);
    if (claim(name.c_str()) >= 0) return name;
    if (errno != EEXIST) fail("cannot write '{}': {}", path, last_system_error());
  }
}

}  // namespace

void refuse_changed_file(const std::string& path) {
  refuse("'{}' changed while it was being read; try again once it is written", printable(path));
}

InputFile::InputFile(std::string path) : path_(std::move(path)) {
  const int opened = ::open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (opened < 0) refuse("cannot open '{}': {}", path_, last_system_error());
  descriptor_.reset(new int(opened), [](const int* descriptor) {
    ::close(*descriptor);
    delete descriptor;
  });
  if (!is_file(path_)) refuse("'{}' is {}", path_, is_folder(path_) ? "a folder, not a file" : "not a regular file");
  version_ = FileVersion::of(opened);
}

void InputFile::read(std::size_t offset, void* into, std::size_t count) const {
  if (offset > size() || count > size() - offset) refuse("the file is truncated");
  for (std::size_t done = 0; done < count;) {
    const ssize_t got =
        ::pread(descriptor(), static_cast<char*>(into) + done, count - done, static_cast<off_t>(offset + done));
    if (got == 0) refuse_changed_file(path_);
    if (got < 0 && errno != EINTR) fail("cannot read '{}': {}", path_, last_system_error());
    if (got > 0) done += static_cast<std::size_t>(got);
  }
}

std::string InputFile::head(std::size_t count) const {
  std::string bytes(std::min(count, size()), '\0');
  read(0, bytes.data(), bytes.size());
  return bytes;
}

void InputFile::check_unchanged() const {
  if (FileVersion::of(descriptor()) != version_) refuse_changed_file(path_);
}

Bytes Bytes::read(const std::string& path) {
  const InputFile file(path);
  JobFiles::note_read(path);
  const auto block = std::static_pointer_cast<std::byte>(allocate_host(file.size()));
  file.read(0, block.get(), file.size());
  file.check_unchanged();
  return {block, file.size()};
}

Bytes Bytes::copy(std::span<const std::byte> source) {
  const auto block = std::static_pointer_cast<std::byte>(allocate_host(source.size()));
  // GCC 12 compiles `ranges::copy` of these to a loop over single bytes.
  if (!source.empty()) std::memcpy(block.get(), source.data(), source.size());
  return {block, source.size()};
}

Bytes Bytes::slice(std::size_t offset, std::size_t size) const {
  if (offset > size_ || size > size_ - offset) {
    refuse("the file is truncated or damaged: it has {} bytes, and {} are wanted from offset {}", size_, size, offset);
  }
  Bytes part = *this;
  part.data_ = {data_, data() + offset};
  part.size_ = size;
  return part;
}

Bytes Bytes::slice(std::string_view part) const {
  if (part.empty()) return {};
  return slice(static_cast<std::size_t>(part.data() - text().data()), part.size());
}

Tensor Bytes::as_tensor(DType dtype, Ints shape) const {
  // In a file, any byte but zero may spell true.
  if (dtype == DType::kBool) return as_tensor(DType::kUInt8, std::move(shape)).cast(dtype);
  const std::size_t element = size_of(dtype);
  if (size_ % element != 0 || size_ / element != static_cast<std::size_t>(element_count(shape))) {
    refuse("{} bytes of data do not make a {} tensor of shape {}", size_, to_string(dtype), to_string(shape));
  }
  if (size_ > 0 && reinterpret_cast<std::uintptr_t>(data()) % element == 0) {
    return {dtype, std::move(shape), std::const_pointer_cast<std::byte>(data_)};
  }
  Tensor aligned(dtype, std::move(shape));
  if (size_ > 0) std::memcpy(aligned.data(), data(), size_);
  return aligned;
}

AtomicFile::AtomicFile(std::string path) : path_(std::move(path)) {
  if (is_folder(path_)) refuse("cannot write '{}': it is a folder", path_);
  JobFiles::check_not_read(path_);
  // Renaming over a device or a link would replace it rather than write to it.
  std::error_code missing;
  if (const fs::path target = fs::canonical(path_, missing); !missing) {
    if (!is_file(target)) refuse("cannot write '{}': it is not a regular file", path_);
    if (::access(target.c_str(), W_OK) != 0) fail("cannot write '{}': {}", path_, last_system_error());
    path_ = target;
  }
  // A file with no name leaves nothing behind when the process is killed. Not every file system offers one.
  if (is_folder("/proc/self/fd")) {
    descriptor_ = ::open(parent_folder(path_).c_str(), O_WRONLY | O_TMPFILE | O_CLOEXEC, 0666);
  }
  if (descriptor_ >= 0) return;
  temporary_ = claim_name_beside(path_, [&](const char* name) {
    return descriptor_ = ::open(name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  });
}

AtomicFile::~AtomicFile() {
  if (descriptor_ < 0) return;
  ::close(descriptor_);
  if (!temporary_.empty()) ::unlink(temporary_.c_str());
}

void AtomicFile::write(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = ::write(descriptor_, bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) fail("cannot write '{}': {}", path_, last_system_error());
    if (written > 0) bytes.remove_prefix(static_cast<std::size_t>(written));
  }
}

void AtomicFile::seek(std::size_t offset) {
  if (::lseek(descriptor_, static_cast<off_t>(offset), SEEK_SET) < 0)
    fail("cannot write '{}': {}", path_, last_system_error());
}

void AtomicFile::commit() {
  if (struct stat old{}; ::stat(path_.c_str(), &old) == 0) ::fchmod(descriptor_, old.st_mode & 0777);
  if (::fdatasync(descriptor_) != 0) fail("cannot write '{}': {}", path_, last_system_error());
  if (temporary_.empty()) {
    const std::string unnamed = format("/proc/self/fd/{}", descriptor_);
    temporary_ = claim_name_beside(path_, [&](const char* name) {
      return ::linkat(AT_FDCWD, unnamed.c_str(), AT_FDCWD, name, AT_SYMLINK_FOLLOW);
    });
  }
  if (::rename(temporary_.c_str(), path_.c_str()) != 0) fail("cannot write '{}': {}", path_, last_system_error());
  ::close(descriptor_);
  descriptor_ = -1;
}

void write_file(const std::string& path, std::string_view contents) {
  AtomicFile file(path);
  file.write(contents);
  file.commit();
}

bool is_file(const std::string& path) {
  std::error_code ignored;
  return fs::is_regular_file(path, ignored);
}

bool is_folder(const std::string& path) {
  std::error_code ignored;
  return fs::is_directory(path, ignored);
}

void create_folders(const std::string& path) {
  std::error_code error;
  fs::create_directories(path, error);
  if (error) fail("cannot create the folder '{}': {}", path, error.message());
}

std::string parent_folder(const std::string& path) {
  const std::string parent = fs::path(path).parent_path();
  return parent.empty() ? "." : parent;
}

std::string path_inside(const std::string& folder, const std::string& relative) {
  std::error_code root_error, path_error;
  const fs::path root = fs::canonical(folder, root_error);
  const fs::path path = fs::weakly_canonical(root / relative, path_error);
  const fs::path below = path.lexically_relative(root);
  const bool plain = relative.find('\0') == std::string::npos && !fs::path(relative).is_absolute();
  if (root_error || path_error || !plain || below.empty() || *below.begin() == "..") {
    refuse("'{}' lies outside the folder '{}'", printable(relative), folder);
  }
  return path;
}

std::string path_beside(const std::string& file, const std::string& relative) {
  const fs::path below = fs::path(relative).lexically_normal();
  if (relative.find('\0') == std::string::npos && below.is_relative() && !below.empty() && *below.begin() != "..") {
    std::error_code missing;
    const fs::path blobs = fs::canonical(file, missing).parent_path();
    const fs::path blob = fs::canonical(parent_folder(file) / below, missing);
    if (blobs.filename() == "blobs" && blob.parent_path() == blobs) return blob;
  }
  return path_inside(parent_folder(file), relative);
}

std::string user_cache_folder() {
  if (const char* cache = std::getenv("XDG_CACHE_HOME"); cache && *cache) return format("{}/tensorkiln", cache);
  if (const char* home = std::getenv("HOME"); home && *home) return format("{}/.cache/tensorkiln", home);
  return {};
}

}  // namespace kiln
