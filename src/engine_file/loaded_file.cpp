#include "engine_file/loaded_file.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <memory>
#include <tuple>

#include "engine_file/engine_file.hpp"
#include "support/format.hpp"

namespace kiln {
namespace {

// Below these sizes, what is saved is not worth an open file and a mapping, of which a process has only so many.
constexpr std::size_t kSmallFileBytes = std::size_t{4} << 20, kSmallTensorBytes = std::size_t{64} << 10;

struct Unmap {
  std::size_t size;
  void operator()(std::byte* pages) const { ::munmap(pages, size); }
};

/// In pages of its own, which can be replaced one by one.
std::unique_ptr<std::byte, Unmap> read_into_pages(const InputFile& file) {
  const std::size_t size = std::max<std::size_t>(file.size(), 1);
  void* address = ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (address == MAP_FAILED) fail("out of host memory: {} more is needed", format_bytes(size));
  std::unique_ptr<std::byte, Unmap> pages(static_cast<std::byte*>(address), {size});
  ::madvise(address, size, MADV_HUGEPAGE);
  file.read(0, address, file.size());
  return pages;
}

}  // namespace

LoadedFile::LoadedFile(const std::string& path) : file_(path) {
  JobFiles::note_read(path);
  bytes_ = {read_into_pages(*file_), file_->size()};
}

void LoadedFile::release(const Tensor& tensor) {
  const auto offset = reinterpret_cast<std::uintptr_t>(tensor.data()) - reinterpret_cast<std::uintptr_t>(bytes_.data());
  if (!file_ || offset >= bytes_.size() || bytes_.size() < kSmallFileBytes || tensor.bytes() < kSmallTensorBytes)
    return;
  const auto page = static_cast<std::size_t>(::sysconf(_SC_PAGESIZE));
  const std::size_t first = (offset + page - 1) / page * page, end = (offset + tensor.bytes()) / page * page;
  // The file takes the copy's place, since a kernel may pack one weight in several parts.
  if (first < end && ::mmap(const_cast<std::byte*>(bytes_.data()) + first, end - first, PROT_READ,
                            MAP_PRIVATE | MAP_FIXED, file_->descriptor(), static_cast<off_t>(first)) != MAP_FAILED) {
    is_whole_ = false;
  }
}

void LoadedFile::finish_loading() {
  if (is_whole_) {
    file_.reset();
  } else if (file_) {
    file_->check_unchanged();
  }
}

void LoadedFile::restore() {
  if (is_whole_ || !file_) return;
  const std::size_t size = bytes_.size();
  auto pages = FileVersion::of(file_->descriptor()).size == size ? read_into_pages(*file_) : nullptr;
  if (!pages || !is_same_engine({reinterpret_cast<const char*>(pages.get()), size}, bytes_.text())) {
    refuse(
        "'{}' was overwritten after the engine was loaded from it. The engine still runs, but its weights cannot be "
        "read "
        "back; put the old contents back, or load the new file",
        printable(file_->path()));
  }
  void* const place = const_cast<std::byte*>(bytes_.data());
  if (::mremap(pages.get(), size, size, MREMAP_MAYMOVE | MREMAP_FIXED, place) == MAP_FAILED) {
    fail("out of host memory: {} more is needed", format_bytes(size));
  }
  std::ignore = pages.release();
  is_whole_ = true;
}

}  // namespace kiln
