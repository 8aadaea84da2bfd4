#include "engine_file/engine_file.hpp"

#include <algorithm>
#include <bit>
#include <cstring>
#include <map>

#include "config/settings.hpp"
#include "support/format.hpp"
#include "support/hash.hpp"
#include "support/numeric.hpp"

namespace kiln {
namespace {

static_assert(std::endian::native == std::endian::little, "the engine file is little-endian");

constexpr std::string_view kMagic = "\x89KILN\r\n\x1a";
constexpr std::uint64_t kFormatVersion = 1;
/// The checksum is chained over chunks of this size, so that neither side holds the file in memory.
constexpr std::size_t kChunkBytes = std::size_t{1} << 20;

struct Header {
  char magic[8];
  std::uint64_t version, manifest_bytes, data_bytes;
};

std::size_t data_offset(std::size_t manifest_bytes) {
  return round_up(static_cast<std::int64_t>(sizeof(Header) + manifest_bytes), kBlobAlignment);
}

template <class T>
std::string_view raw_bytes(const T& value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

/// Passes bytes on in whole chunks, and ends them with their checksum.
class ChunkWriter {
 public:
  explicit ChunkWriter(const std::function<void(std::string_view)>& sink) : sink_(sink) {}

  void write(std::string_view bytes) {
    while (!bytes.empty()) {
      const std::size_t taken = std::min(bytes.size(), kChunkBytes - chunk_.size());
      chunk_.append(bytes.substr(0, taken));
      bytes.remove_prefix(taken);
      written_ += taken;
      if (chunk_.size() == kChunkBytes) flush();
    }
  }
  void pad_to(std::size_t offset) { write(std::string(offset - written_, '\0')); }
  void finish() {
    if (!chunk_.empty()) flush();
    sink_(raw_bytes(checksum_));
  }

 private:
  void flush() {
    checksum_ = checksum(chunk_, checksum_);
    sink_(chunk_);
    chunk_.clear();
  }

  const std::function<void(std::string_view)>& sink_;
  std::string chunk_;
  std::size_t written_ = 0;
  std::uint64_t checksum_ = 0;
};

std::string_view stored_checksum(std::string_view file) { return file.substr(file.size() - sizeof(std::uint64_t)); }

bool matches_checksum(std::string_view file) {
  const std::string_view covered = file.substr(0, file.size() - sizeof(std::uint64_t));
  std::uint64_t found = 0;
  for (std::size_t at = 0; at < covered.size(); at += kChunkBytes)
    found = checksum(covered.substr(at, kChunkBytes), found);
  return stored_checksum(file) == raw_bytes(found);
}

}  // namespace

EngineImage::EngineImage(const Model& model, const SavedKernels& kernels) : manifest_(write_manifest(model, kernels)) {}

std::size_t EngineImage::size() const {
  return data_offset(manifest_.cbor.size()) + manifest_.data_bytes + sizeof(std::uint64_t);
}

void EngineImage::write(const std::function<void(std::string_view)>& sink) const {
  Header header{{}, kFormatVersion, manifest_.cbor.size(), manifest_.data_bytes};
  kMagic.copy(header.magic, sizeof header.magic);
  ChunkWriter out(sink);
  out.write(raw_bytes(header));
  out.write(manifest_.cbor);
  const std::size_t data = data_offset(manifest_.cbor.size());
  out.pad_to(data);
  for (const auto& [offset, bytes] : manifest_.blobs) {
    out.pad_to(data + offset);
    out.write(bytes);
  }
  out.finish();
}

bool starts_as_engine(std::string_view bytes) { return bytes.starts_with(kMagic); }

bool is_same_engine(std::string_view file, std::string_view original) {
  return stored_checksum(file) == stored_checksum(original) && matches_checksum(file);
}

EngineContents read_engine(const Bytes& file) {
  if (file.size() == 0) refuse("it is empty");
  if (!kMagic.starts_with(file.text().substr(0, kMagic.size()))) {
    refuse("it is not a Tensorkiln engine; a model must be built into one first");
  }
  Header header{};
  if (file.size() < sizeof header) refuse("it is truncated: it has only {} bytes", file.size());
  std::memcpy(&header, file.data(), sizeof header);
  if (header.version != kFormatVersion) {
    refuse("it has format version {}, and this release reads version {}: it is from a newer release, or damaged",
           header.version, kFormatVersion);
  }
  const bool fits = header.manifest_bytes <= file.size() && header.data_bytes <= file.size();
  const std::size_t data = fits ? data_offset(header.manifest_bytes) : 0;
  if (!fits || data + header.data_bytes + sizeof(std::uint64_t) != file.size()) {
    refuse("it is truncated or damaged: its {} bytes are not the size that its header gives", file.size());
  }
  if (!matches_checksum(file.text())) refuse("it is damaged: its checksum does not match");
  return read_manifest(
      file.text().substr(sizeof header, header.manifest_bytes),
      [&](std::size_t offset, std::size_t size) { return file.slice(data, header.data_bytes).slice(offset, size); });
}

Model self_contained(const Model& model) {
  const Manifest manifest = write_manifest(model, {});
  std::map<std::pair<std::size_t, std::size_t>, Bytes> copies;
  for (const auto& [offset, bytes] : manifest.blobs)
    copies[{offset, bytes.size()}] = Bytes::copy(std::as_bytes(std::span(bytes)));
  Model own = read_manifest(manifest.cbor, [&](std::size_t offset, std::size_t size) {
                return copies.at({offset, size});
              }).model;
  own.config = without_data(model.config);
  own.custom_ops = model.custom_ops;
  return own;
}

}  // namespace kiln
