#include "data/zip.hpp"

#include <zlib.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "support/format.hpp"
#include "support/text.hpp"

namespace kiln {
namespace {

constexpr std::string_view kLocalMark = "PK\3\4", kEntryMark = "PK\1\2", kEndMark = "PK\5\6";
constexpr std::string_view kEnd64Mark = "PK\6\6", kLocatorMark = "PK\6\7";
constexpr std::uint64_t kSeeZip64 = 0xffffffff;
constexpr std::uint64_t kZip64Version = 45, kUtf8Flag = 0x800, kNewYear1980 = 0x21;
constexpr std::uint64_t kDeflateMaxRatio = 1032;
constexpr std::size_t kZlibStep = 1 << 30;  // zlib counts bytes in 32 bits.

std::string_view zip_field(std::string_view bytes, std::uint64_t offset, std::uint64_t size) {
  if (offset > bytes.size() || size > bytes.size() - offset) refuse("the zip archive is truncated or damaged");
  return bytes.substr(offset, size);
}

std::uint64_t zip_number(std::string_view bytes, std::uint64_t offset, std::size_t size) {
  std::uint64_t value = 0;
  std::memcpy(&value, zip_field(bytes, offset, size).data(), size);
  return value;
}

void expect_mark(std::string_view bytes, std::uint64_t offset, std::string_view mark) {
  if (zip_field(bytes, offset, mark.size()) != mark) refuse("the zip archive is damaged at byte {}", offset);
}

/// Replaces, in order, each value that did not fit 32 bits with the one in the Zip64 field among `extras`.
void widen(std::string_view extras, std::initializer_list<std::uint64_t*> values) {
  for (std::size_t at = 0; at + 4 <= extras.size(); at += 4 + zip_number(extras, at + 2, 2)) {
    if (zip_number(extras, at, 2) != 1) continue;
    std::size_t next = at + 4;
    for (std::uint64_t* value : values) {
      if (*value == kSeeZip64) *value = zip_number(extras, std::exchange(next, next + 8), 8);
    }
  }
}

/// Little-endian numbers, each with its size in bytes.
std::string zip_numbers(std::initializer_list<std::pair<std::uint64_t, std::size_t>> fields) {
  std::string bytes;
  for (const auto& [value, size] : fields) bytes.append(reinterpret_cast<const char*>(&value), size);
  return bytes;
}

}  // namespace

std::vector<ZipMember> list_zip(const Bytes& archive) {
  const std::string_view bytes = archive.text();
  const std::size_t end = bytes.rfind(kEndMark);
  if (end == std::string_view::npos) refuse("the zip archive is truncated: it has no directory");
  std::uint64_t count = zip_number(bytes, end + 10, 2), at = zip_number(bytes, end + 16, 4);
  if (end >= 20 && bytes.substr(end - 20, 4) == kLocatorMark) {
    const std::uint64_t end64 = zip_number(bytes, end - 12, 8);
    expect_mark(bytes, end64, kEnd64Mark);
    count = zip_number(bytes, end64 + 32, 8);
    at = zip_number(bytes, end64 + 48, 8);
  }
  std::vector<ZipMember> members;
  while (members.size() < count) {
    expect_mark(bytes, at, kEntryMark);
    const auto number = [&](std::size_t offset, std::size_t size) { return zip_number(bytes, at + offset, size); };
    const std::uint64_t method = number(10, 2), name_size = number(28, 2), extras_size = number(30, 2);
    std::uint64_t stored_size = number(20, 4), local = number(42, 4);
    ZipMember member{std::string(zip_field(bytes, at + 46, name_size)),
                     {},
                     number(24, 4),
                     method == Z_DEFLATED,
                     static_cast<std::uint32_t>(number(16, 4))};
    if ((number(8, 2) & 1) != 0 || (method != 0 && !member.deflated)) {
      refuse("'{}' is encrypted, or compressed by a method other than deflate", printable(member.name));
    }
    widen(zip_field(bytes, at + 46 + name_size, extras_size), {&member.size, &stored_size, &local});
    expect_mark(bytes, local, kLocalMark);
    const std::uint64_t data = local + 30 + zip_number(bytes, local + 26, 2) + zip_number(bytes, local + 28, 2);
    member.stored = archive.slice(zip_field(bytes, data, stored_size));
    if (member.size > stored_size * (member.deflated ? kDeflateMaxRatio : 1)) {
      refuse("'{}' claims {} bytes, more than the archive can hold", printable(member.name), member.size);
    }
    members.push_back(std::move(member));
    at += 46 + name_size + extras_size + number(32, 2);
  }
  return members;
}

ZipStream::ZipStream(ZipMember member) : member_(std::move(member)) {
  if (!member_.deflated) return;
  inflater_.reset(new z_stream{}, [](z_stream* stream) {
    inflateEnd(stream);
    delete stream;
  });
  if (inflateInit2(inflater_.get(), -MAX_WBITS) != Z_OK) fail("zlib could not start");
}

void ZipStream::inflate_into(unsigned char* into, std::size_t count) {
  z_stream& stream = *inflater_;
  for (stream.next_out = into; stream.next_out != into + count;) {
    auto* const start = reinterpret_cast<Bytef*>(const_cast<std::byte*>(member_.stored.data()));
    stream.next_in = start + consumed_;
    stream.avail_in = static_cast<uInt>(std::min<std::size_t>(member_.stored.size() - consumed_, kZlibStep));
    stream.avail_out = static_cast<uInt>(std::min<std::size_t>(into + count - stream.next_out, kZlibStep));
    const int status = inflate(&stream, Z_NO_FLUSH);
    consumed_ = stream.next_in - start;
    if (status != Z_OK && !(status == Z_STREAM_END && stream.next_out == into + count)) {
      refuse("the compressed data is damaged");
    }
  }
}

void ZipStream::read(void* into, std::size_t count) {
  if (count > left()) refuse("the file is truncated");
  if (count == 0) return;
  auto* const bytes = static_cast<unsigned char*>(into);
  if (inflater_) {
    inflate_into(bytes, count);
  } else {
    std::memcpy(bytes, member_.stored.data() + position_, count);
  }
  member_.stored.release_pages();
  position_ += count;
  if (!member_.crc) return;
  crc_ = crc32_z(crc_, bytes, count);
  if (left() == 0 && crc_ != *member_.crc) refuse("the data is damaged: its checksum does not match");
}

void ZipWriter::add(std::string_view name, const std::vector<std::string_view>& parts) {
  if (name.size() > 0xffff) refuse("a name of {} bytes is too long for a zip archive", name.size());
  std::uint64_t size = 0, crc = 0;
  for (const std::string_view part : parts) {
    size += part.size();
    if (!part.empty()) crc = crc32_z(crc, reinterpret_cast<const Bytef*>(part.data()), part.size());
  }
  const std::uint64_t flags = is_utf8(name) ? kUtf8Flag : 0;
  // Every member is written as Zip64, so that large ones take no other path.
  const std::string common = zip_numbers({{kZip64Version, 2}, {flags, 2}, {0, 4}, {kNewYear1980, 2}, {crc, 4}}) +
                             zip_numbers({{kSeeZip64, 4}, {kSeeZip64, 4}, {name.size(), 2}});
  const std::string local = std::string(kLocalMark) + common + zip_numbers({{20, 2}}) + std::string(name) +
                            zip_numbers({{1, 2}, {16, 2}, {size, 8}, {size, 8}});
  directory_ += std::string(kEntryMark) + zip_numbers({{kZip64Version, 2}}) + common +
                zip_numbers({{28, 2}, {0, 6}, {0, 4}, {kSeeZip64, 4}}) + std::string(name) +
                zip_numbers({{1, 2}, {24, 2}, {size, 8}, {size, 8}, {offset_, 8}});
  file_.write(local);
  for (const std::string_view part : parts) file_.write(part);
  offset_ += local.size() + size;
  ++count_;
}

void ZipWriter::commit() {
  const std::uint64_t size = directory_.size();
  file_.write(directory_);
  file_.write(std::string(kEnd64Mark) + zip_numbers({{44, 8}, {kZip64Version, 2}, {kZip64Version, 2}, {0, 8}}) +
              zip_numbers({{count_, 8}, {count_, 8}, {size, 8}, {offset_, 8}}));
  file_.write(std::string(kLocatorMark) + zip_numbers({{0, 4}, {offset_ + size, 8}, {1, 4}}));
  file_.write(std::string(kEndMark) + zip_numbers({{0, 4}, {kSeeZip64, 4}, {kSeeZip64, 4}, {kSeeZip64, 4}, {0, 2}}));
  file_.commit();
}

}  // namespace kiln
