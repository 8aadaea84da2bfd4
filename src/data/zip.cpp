#include "data/zip.hpp"

#include <minizip/unzip.h>
#include <minizip/zip.h>

#include <algorithm>
#include <exception>
#include <utility>

#include "support/format.hpp"
#include "support/text.hpp"

namespace kiln {

/// A file as minizip sees it. An error must not unwind through C, so it waits for `check`.
struct ZipIo {
  /// Reads or writes at `position`, and returns how many bytes that was.
  std::function<std::size_t(void* bytes, std::size_t count)> transfer;
  std::uint64_t size = 0, position = 0;
  std::exception_ptr error;

  void check(bool ok, std::string_view problem) const {
    if (error) std::rethrow_exception(error);
    if (!ok) refuse("{}", problem);
  }

  static uLong advance(void* self, void* /*stream*/, void* bytes, uLong count) {
    auto& io = *static_cast<ZipIo*>(self);
    try {
      const std::size_t done = io.transfer(bytes, count);
      io.position += done;
      io.size = std::max(io.size, done > 0 ? io.position : 0);
      return done;
    } catch (...) {
      io.error = std::current_exception();
      return 0;
    }
  }

  zlib_filefunc64_def callbacks() {
    return {[](void* self, const void*, int) { return self; },
            advance,
            [](void* self, void*, const void* bytes, uLong count) {
              return advance(self, nullptr, const_cast<void*>(bytes), count);
            },
            [](void* self, void*) -> ZPOS64_T { return static_cast<ZipIo*>(self)->position; },
            [](void* self, void*, ZPOS64_T offset, int origin) {
              auto& io = *static_cast<ZipIo*>(self);
              io.position = offset + (origin == SEEK_SET ? 0 : origin == SEEK_CUR ? io.position : io.size);
              return 0L;
            },
            [](void*, void*) { return 0; },
            [](void*, void*) { return 1; },
            this};
  }
};

namespace {

constexpr std::uint64_t kDeflateMaxRatio = 1032;
constexpr std::size_t kZipStep = 1 << 30;  // minizip counts bytes in an int.
constexpr std::size_t kLongestZipName = 0xffff;

/// minizip reads one member at a time through a handle, so each member has its own.
class ZipReader {
 public:
  explicit ZipReader(const InputFile& file) : io_{.size = file.size()} {
    io_.transfer = [this, file](void* into, std::size_t count) {
      const std::size_t at = std::min<std::size_t>(io_.position, file.size());
      count = std::min(count, file.size() - at);
      file.read(at, into, count);
      return count;
    };
    zlib_filefunc64_def callbacks = io_.callbacks();
    handle_.reset(unzOpen2_64("", &callbacks));
    io_.check(handle_ != nullptr, "the zip archive is truncated or damaged: it has no directory");
  }

  unzFile handle() const { return handle_.get(); }
  void check(int status) const { io_.check(status == UNZ_OK, "the zip archive is truncated or damaged"); }

  void read(char* into, std::size_t count) const {
    if (count == 0) return;
    for (std::size_t step = 0; count > 0; into += step, count -= step) {
      step = std::min(count, kZipStep);
      io_.check(unzReadCurrentFile(handle(), into, step) == static_cast<int>(step), "the data is truncated or damaged");
    }
    if (unzeof(handle()) != 1) return;
    io_.check(unzCloseCurrentFile(handle()) == UNZ_OK, "the data is damaged: its checksum does not match");
  }

 private:
  ZipIo io_;
  std::unique_ptr<void, int (*)(unzFile)> handle_{nullptr, unzClose};
};

ZipMember current_member(const InputFile& file, const ZipReader& directory) {
  unz_file_info64 info{};
  directory.check(unzGetCurrentFileInfo64(directory.handle(), &info, nullptr, 0, nullptr, 0, nullptr, 0));
  std::string name(info.size_filename, '\0');
  directory.check(unzGetCurrentFileInfo64(directory.handle(), &info, name.data(), name.size(), nullptr, 0, nullptr, 0));
  const bool deflated = info.compression_method == Z_DEFLATED;
  if ((info.flag & 1) != 0 || (info.compression_method != 0 && !deflated)) {
    refuse("'{}' is encrypted, or compressed by a method other than deflate", printable(name));
  }
  if (info.compressed_size > file.size() ||
      info.uncompressed_size > info.compressed_size * (deflated ? kDeflateMaxRatio : 1)) {
    refuse("'{}' claims {} bytes, more than the archive can hold", printable(name), info.uncompressed_size);
  }
  unz64_file_pos place{};
  directory.check(unzGetFilePos64(directory.handle(), &place));
  const auto read = [file, place, reader = std::shared_ptr<ZipReader>()](void* into, std::size_t count) mutable {
    if (!reader) {
      reader = std::make_shared<ZipReader>(file);
      reader->check(unzGoToFilePos64(reader->handle(), &place));
      reader->check(unzOpenCurrentFile(reader->handle()));
    }
    reader->read(static_cast<char*>(into), count);
  };
  return {std::move(name), info.uncompressed_size, read};
}

}  // namespace

std::vector<ZipMember> list_zip(const InputFile& file) {
  const ZipReader directory(file);
  unz_global_info64 totals{};
  directory.check(unzGetGlobalInfo64(directory.handle(), &totals));
  std::vector<ZipMember> members;
  while (members.size() < totals.number_entry) {
    directory.check((members.empty() ? unzGoToFirstFile : unzGoToNextFile)(directory.handle()));
    members.push_back(current_member(file, directory));
  }
  return members;
}

struct ZipWriter::Archive {
  explicit Archive(const std::string& path) : file(path) {}
  void check(int status) const { io.check(status == ZIP_OK, "the zip archive cannot be written"); }

  AtomicFile file;
  ZipIo io;
  std::unique_ptr<void, void (*)(zipFile)> handle{nullptr, [](zipFile zip) { zipClose(zip, nullptr); }};
};

ZipWriter::ZipWriter(const std::string& path) : archive_(std::make_unique<Archive>(path)) {
  archive_->io.transfer = [&archive = *archive_](void* bytes, std::size_t count) {
    archive.file.seek(archive.io.position);
    archive.file.write({static_cast<const char*>(bytes), count});
    return count;
  };
  zlib_filefunc64_def callbacks = archive_->io.callbacks();
  archive_->handle.reset(zipOpen2_64("", APPEND_STATUS_CREATE, nullptr, &callbacks));
}

ZipWriter::~ZipWriter() = default;

void ZipWriter::add(const std::string& name, const std::vector<std::string_view>& parts) {
  constexpr uLong kUtf8Flag = 0x800, kNewYear1980 = 0x210000;
  if (name.size() > kLongestZipName) refuse("a name of {} bytes is too long for a zip archive", name.size());
  if (name.find('\0') != std::string::npos) refuse("the name '{}' cannot be written in a zip archive", printable(name));
  zipFile zip = archive_->handle.get();
  const zip_fileinfo info{.dosDate = kNewYear1980};
  archive_->check(zipOpenNewFileInZip4_64(zip, name.c_str(), &info, nullptr, 0, nullptr, 0, nullptr, /*method=*/0,
                                          /*level=*/0, /*raw=*/0, 0, 0, 0, nullptr, 0, 0,
                                          is_utf8_text(name) ? kUtf8Flag : 0, /*zip64=*/1));
  for (const std::string_view part : parts) {
    for (std::size_t at = 0; at < part.size(); at += kZipStep) {
      archive_->check(zipWriteInFileInZip(zip, part.data() + at, std::min(part.size() - at, kZipStep)));
    }
  }
  archive_->check(zipCloseFileInZip(zip));
}

void ZipWriter::commit() {
  archive_->check(zipClose(archive_->handle.release(), nullptr));
  archive_->file.commit();
}

}  // namespace kiln
