#include "support/files.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <system_error>

#include "support/format.hpp"

namespace kiln {
namespace {

namespace fs = std::filesystem;

std::string last_system_error() { return std::generic_category().message(errno); }

struct OpenFile {
  int descriptor;
  ~OpenFile() {
    if (descriptor >= 0) ::close(descriptor);
  }
};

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

Bytes Bytes::map(const std::string& path) {
  const OpenFile file{::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)};
  struct stat status{};
  if (file.descriptor < 0 || ::fstat(file.descriptor, &status) != 0) {
    refuse("cannot open '{}': {}", path, last_system_error());
  }
  if (!S_ISREG(status.st_mode))
    refuse("'{}' is {}", path, S_ISDIR(status.st_mode) ? "a folder, not a file" : "not a regular file");
  Bytes bytes;
  const std::size_t size = bytes.size_ = static_cast<std::size_t>(status.st_size);
  if (size == 0) return bytes;
  void* address = ::mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file.descriptor, 0);
  if (address == MAP_FAILED) fail("cannot map '{}' ({}): {}", path, format_bytes(size), last_system_error());
  bytes.data_ = {static_cast<const std::byte*>(address),
                 [address, size](const std::byte*) { ::munmap(address, size); }};
  bytes.mapped_ = true;
  return bytes;
}

Bytes Bytes::copy(std::span<const std::byte> source) {
  const auto block = std::make_shared<Tensor>(DType::kUInt8, Ints{static_cast<std::int64_t>(source.size())});
  if (!source.empty()) std::memcpy(block->data(), source.data(), source.size());
  Bytes bytes;
  bytes.data_ = {block, block->as<const std::byte>()};
  bytes.size_ = source.size();
  return bytes;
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

void Bytes::release_pages() const {
  if (!mapped_ || size_ == 0) return;
  const auto page = static_cast<std::uintptr_t>(::sysconf(_SC_PAGESIZE));
  const std::uintptr_t lead = reinterpret_cast<std::uintptr_t>(data()) % page;
  ::madvise(const_cast<std::byte*>(data()) - lead, size_ + lead, MADV_DONTNEED);
}

AtomicFile::AtomicFile(std::string path) : path_(std::move(path)) {
  if (is_folder(path_)) refuse("cannot write '{}': it is a folder", path_);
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

std::string user_cache_folder() {
  if (const char* cache = std::getenv("XDG_CACHE_HOME"); cache && *cache) return format("{}/tensorkiln", cache);
  if (const char* home = std::getenv("HOME"); home && *home) return format("{}/.cache/tensorkiln", home);
  return {};
}

}  // namespace kiln
