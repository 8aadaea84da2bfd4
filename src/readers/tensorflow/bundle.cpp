// The index is a LevelDB table: blocks of prefix-compressed entries, a block that lists those blocks, and a footer.
#include "readers/tensorflow/bundle.hpp"

#include <snappy-c.h>

#include <bit>
#include <cstring>

#include "readers/tensorflow/crc32c.hpp"
#include "readers/tensorflow/messages.hpp"
#include "support/format.hpp"

namespace kiln::tensorflow {
namespace {

constexpr std::size_t kFooterBytes = 48;
constexpr std::size_t kMaxIndexBytes = std::size_t{1} << 27;  // once expanded; a million variables need less

template <class T>
T load(const char* bytes) {
  T value;
  std::memcpy(&value, bytes, sizeof value);
  return value;
}

std::string_view take(std::string_view& bytes, std::uint64_t count) {
  if (count > bytes.size()) refuse("a length outruns the file");
  const std::string_view taken = bytes.substr(0, count);
  bytes.remove_prefix(count);
  return taken;
}

std::uint64_t take_varint(std::string_view& bytes) {
  std::uint64_t value = 0;
  for (int shift = 0; shift < 64; shift += 7) {
    const auto byte = static_cast<std::uint8_t>(take(bytes, 1)[0]);
    value |= std::uint64_t{byte & 0x7fU} << shift;
    if (byte < 0x80) return value;
  }
  refuse("a number is too long");
}

class Table {
 public:
  explicit Table(std::string_view file) : file_(file) {}

  /// The entries of the block whose offset and size start `handle`.
  std::map<std::string, std::string> read_block(std::string_view handle) {
    const std::string block = expanded(handle);
    if (block.size() < 4) refuse("a block is too short");
    const std::uint64_t trailer = 4 * (std::uint64_t{load<std::uint32_t>(block.data() + block.size() - 4)} + 1);
    if (trailer > block.size()) refuse("a block is too short");
    std::map<std::string, std::string> entries;
    std::string key;
    for (std::string_view rest(block.data(), block.size() - trailer); !rest.empty();) {
      const std::uint64_t shared = take_varint(rest), unshared = take_varint(rest), length = take_varint(rest);
      if (shared > key.size()) refuse("a key is malformed");
      key.resize(shared);
      key += take(rest, unshared);
      spend(key.size() + 64);
      entries[key] = take(rest, length);
    }
    return entries;
  }

 private:
  void spend(std::size_t bytes) {
    if (bytes > budget_) refuse("it expands past the limit of {}", format_bytes(kMaxIndexBytes));
    budget_ -= bytes;
  }

  std::string expanded(std::string_view handle) {
    std::string_view rest = file_;
    take(rest, take_varint(handle));
    const std::string_view stored = take(rest, take_varint(handle)), trailer = take(rest, 5);
    spend(stored.size());
    if (masked_crc32c({stored.data(), stored.size() + 1}) != load<std::uint32_t>(trailer.data() + 1)) {
      refuse("a block fails its checksum");
    }
    if (trailer[0] == 0) return std::string(stored);
    std::size_t size = 0;
    if (trailer[0] == 1 && snappy_uncompressed_length(stored.data(), stored.size(), &size) == SNAPPY_OK) {
      spend(size);
      std::string block(size, '\0');
      if (snappy_uncompress(stored.data(), stored.size(), block.data(), &size) == SNAPPY_OK) return block;
    }
    refuse("a block cannot be decompressed");
  }

  std::string_view file_;
  std::size_t budget_ = kMaxIndexBytes;
};

/// Maps a file of the bundle, which no link may lead out of its folder.
Bytes map_part(const std::string& path) {
  return Bytes::read(path_inside(parent_folder(path), path.substr(path.rfind('/') + 1)));
}

/// The protobuf utility has no getter for a fixed32, but a float has the same wire type.
std::uint32_t stored_crc(const Message& entry) { return std::bit_cast<std::uint32_t>(entry.float32(6)); }

}  // namespace

bool Bundle::is_index(std::string_view file) {
  return file.size() >= kFooterBytes && load<std::uint64_t>(file.data() + file.size() - 8) == 0xdb4775248b80fb57;
}

Bundle::Bundle(std::string prefix) : prefix_(std::move(prefix)) {
  const Bytes index = map_part(prefix_ + ".index");
  with_context([&] { return format("the variables' index '{}.index' cannot be read", prefix_); },
               [&] {
                 if (!is_index(index.text())) refuse("it is cut short, or is another kind of file");
                 std::string_view footer = index.text().substr(index.size() - kFooterBytes);
                 take_varint(footer);  // the first handle is of a block that bundles leave empty
                 take_varint(footer);
                 Table table(index.text());
                 for (const auto& block : table.read_block(footer)) entries_.merge(table.read_block(block.second));
                 const Message header(entries_[""]);
                 if (header.integer(2) != 0) refuse("it was written on a big-endian machine");
                 shard_count_ = header.integer(1);
               });
}

const Bytes& Bundle::shard(std::int64_t number) {
  if (!shards_.contains(number)) {
    shards_[number] = map_part(format("{}.data-{:05}-of-{:05}", prefix_, number, shard_count_));
  }
  return shards_[number];
}

Tensor Bundle::read(const std::string& key) {
  const auto found = entries_.find(key);
  if (found == entries_.end()) refuse("the checkpoint '{}' has no tensor '{}'", prefix_, printable(key));
  return with_context([&] { return format("tensor '{}' of the checkpoint '{}'", printable(key), prefix_); },
                      [&] {
                        const Message entry(found->second);
                        if (entry.has(7)) refuse("partitioned variables are not supported; freeze the graph first");
                        const DType dtype = read_dtype(entry.integer(1));
                        const Bytes bytes = shard(entry.integer(3))
                                                .slice(static_cast<std::size_t>(entry.integer(4)),
                                                       static_cast<std::size_t>(entry.integer(5)));
                        if (masked_crc32c(bytes.text()) != stored_crc(entry)) refuse("its data fails its checksum");
                        return bytes.as_tensor(dtype, read_shape(entry.message(2)).value_or(Ints{-1}));
                      });
}

}  // namespace kiln::tensorflow
