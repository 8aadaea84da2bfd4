// NumPy's .npy and .npz files. The header is parsed, never evaluated, and no pickle is ever read.
#include <algorithm>
#include <charconv>
#include <cstring>
#include <utility>

#include "data/zip.hpp"
#include "kiln/data.hpp"
#include "support/format.hpp"
#include "support/numeric.hpp"

namespace kiln {
namespace {

constexpr std::string_view kNpyMagic = "\x93NUMPY", kNpySuffix = ".npy";
constexpr std::size_t kMaxNpyHeader = 1 << 16, kMaxNpyRank = 64, kNpyAlignment = 64;

constexpr std::pair<std::string_view, DType> kNpyTypes[] = {
    {"f4", DType::kFloat32}, {"f2", DType::kFloat16}, {"f8", DType::kFloat64}, {"i1", DType::kInt8},
    {"i2", DType::kInt16},   {"i4", DType::kInt32},   {"i8", DType::kInt64},   {"u1", DType::kUInt8},
    {"u2", DType::kUInt16},  {"u4", DType::kUInt32},  {"u8", DType::kUInt64},  {"b1", DType::kBool}};

/// The text that follows `'key':` in a header.
std::string_view npy_value(std::string_view header, std::string_view key) {
  const std::size_t value = header.find_first_not_of(" ", header.find(':', header.find(key)) + 1);
  if (header.find(key) == std::string_view::npos || value == std::string_view::npos) {
    refuse("the NumPy header has no {}", key);
  }
  return header.substr(value);
}

Ints npy_shape(std::string_view text) {
  if (!text.starts_with('(') || text.find(')') == std::string_view::npos) refuse("the NumPy header has a bad shape");
  Ints shape;
  for (std::size_t at = 1; text[at = text.find_first_not_of(" ,L", at)] != ')';) {
    const auto [end, error] = std::from_chars(text.data() + at, text.data() + text.size(), shape.emplace_back());
    if (error != std::errc() || shape.size() > kMaxNpyRank) refuse("the NumPy header has a bad shape");
    at = end - text.data();
  }
  return shape;
}

/// The header and the elements of an .npy file.
std::pair<std::string, Tensor> npy_parts(const Tensor& tensor) {
  if (!tensor.memory().is_host()) refuse("only a tensor in host memory can be written");
  const auto* type = std::find_if(std::begin(kNpyTypes), std::end(kNpyTypes),
                                  [&](const auto& row) { return row.second == tensor.dtype(); });
  if (type == std::end(kNpyTypes)) {
    return npy_parts(tensor.cast(is_float(tensor.dtype()) ? DType::kFloat32 : DType::kInt8));
  }
  std::string shape;
  for (const std::int64_t size : tensor.shape()) shape += format("{}, ", size);
  std::string text = format("{{'descr': '<{}', 'fortran_order': False, 'shape': ({}), }}", type->first, shape);
  const std::size_t prefix = kNpyMagic.size() + 4;
  text.resize(round_up(prefix + text.size() + 1, kNpyAlignment) - prefix, ' ');
  text.back() = '\n';
  const std::string version_and_size{1, 0, static_cast<char>(text.size()), static_cast<char>(text.size() >> 8)};
  return {std::string(kNpyMagic) + version_and_size + text, tensor};
}

std::string_view bytes_of(const Tensor& tensor) { return {tensor.as<const char>(), tensor.bytes()}; }

DataFormat sniff(const InputFile& file) {
  const std::string bytes = file.head(kNpyMagic.size());
  if (bytes.starts_with(kNpyMagic)) return DataFormat::kNpy;
  if (bytes.starts_with("PK\3\4") || bytes.starts_with("PK\5\6")) return DataFormat::kNpz;
  if (bytes.starts_with("\xff\xd8\xff")) return DataFormat::kJpeg;
  return bytes.starts_with("\x89PNG") ? DataFormat::kPng : DataFormat::kUnknown;
}

/// An .npy file, as the one unnamed member of an archive.
ZipMember whole_file(const InputFile& file) {
  return {std::string(kNpySuffix), file.size(), [file, at = std::size_t{0}](void* into, std::size_t count) mutable {
            file.read(std::exchange(at, at + count), into, count);
            file.check_unchanged();
          }};
}

}  // namespace

class ArrayReader::Impl {
 public:
  Impl(const std::string& path, const ZipMember& member)
      : name(member.name.substr(0, member.name.size() - kNpySuffix.size())),
        where_(printable(name.empty() ? path : format("{}, array '{}'", path, name))),
        member_(member) {
    with_context([&] { return where_; }, [&] { read_header(); });
  }

  Tensor read_rows(std::int64_t count) {
    count = std::clamp<std::int64_t>(count, 0, rows_left);
    if (shape.empty() && count == 0) return {dtype, {0}};
    Ints part = shape;
    if (!part.empty()) part[0] = count;
    const std::int64_t first = shape.empty() ? 0 : shape[0] - rows_left;
    rows_left -= count;
    if (!fortran_order_) return read(part);
    // The rows of a column-major array are spread over the whole of it.
    if (!transposed_) transposed_ = read({shape.rbegin(), shape.rend()});
    Ints strides = dense_strides(transposed_->shape());
    std::reverse(strides.begin(), strides.end());
    return Tensor::copy_of({transposed_->as<char>() + first * size_of(dtype), dtype, part, strides});
  }

  std::string name;
  DType dtype = DType::kFloat32;
  Ints shape;
  std::int64_t rows_left = 0;

 private:
  void read_bytes(void* into, std::size_t count) {
    if (count > member_.size) refuse("the file is truncated");
    member_.size -= count;
    member_.read(into, count);
  }

  std::string read_text(std::size_t size) {
    std::string text(size, 0);
    read_bytes(text.data(), size);
    return text;
  }

  void read_header() {
    const std::string magic = read_text(kNpyMagic.size() + 2);
    const char version = magic[kNpyMagic.size()];
    if (!magic.starts_with(kNpyMagic) || version < 1 || version > 3) refuse("not a NumPy array of version 1 to 3");
    std::uint32_t size = 0;
    read_bytes(&size, version == 1 ? 2 : 4);
    if (size > kMaxNpyHeader) refuse("the NumPy header has {} bytes; the limit is {}", size, kMaxNpyHeader);
    const std::string header = read_text(size);

    std::string_view descriptor = npy_value(header, "descr").substr(1);
    descriptor = descriptor.substr(0, descriptor.find_first_of("'\""));
    swap_bytes_ = descriptor.starts_with('>');
    const std::string_view code = descriptor.substr(descriptor.find_first_of("<>|=") == 0 ? 1 : 0);
    const auto* type =
        std::find_if(std::begin(kNpyTypes), std::end(kNpyTypes), [&](const auto& row) { return row.first == code; });
    if (type == std::end(kNpyTypes)) {
      refuse("the elements ('{}') are not plain numbers; save an array of floats, integers or booleans",
             printable(descriptor));
    }
    dtype = type->second;
    shape = npy_shape(npy_value(header, "shape"));
    fortran_order_ = npy_value(header, "fortran_order").starts_with("True") && shape.size() > 1;
    rows_left = shape.empty() ? 1 : shape[0];
    if (static_cast<std::uint64_t>(element_count(shape)) > member_.size / size_of(dtype)) {
      refuse("the file is truncated: {} {} does not fit in {} bytes", to_string(dtype), to_string(shape), member_.size);
    }
  }

  Tensor read(const Ints& sizes) {
    Tensor tensor(dtype, sizes);
    char *const begin = tensor.as<char>(), *const end = begin + tensor.bytes();
    with_context([&] { return where_; }, [&] { read_bytes(begin, end - begin); });
    const std::size_t step = size_of(dtype);
    for (char* element = begin; swap_bytes_ && element != end; element += step) std::reverse(element, element + step);
    if (dtype == DType::kBool) std::transform(begin, end, begin, [](char byte) { return byte != 0; });
    return tensor;
  }

  std::string where_;
  ZipMember member_;  ///< Its size is what is left to read.
  bool swap_bytes_ = false, fortran_order_ = false;
  std::optional<Tensor> transposed_;
};

DataFormat data_format(const std::string& path) {
  const DataFormat kind = sniff(InputFile(path));
  // Data that a job has found counts as read, even if the job stops before it gets there.
  if (kind != DataFormat::kUnknown) JobFiles::note_read(path);
  return kind;
}

bool holds_arrays(const std::string& path) {
  const DataFormat kind = data_format(path);
  if (kind != DataFormat::kNpz) return kind == DataFormat::kNpy;
  const auto members = with_context([&] { return printable(path); }, [&] { return list_zip(InputFile(path)); });
  return std::ranges::any_of(members, [](const ZipMember& member) { return member.name.ends_with(kNpySuffix); });
}

std::vector<ArrayReader> ArrayReader::open(const std::string& path) {
  const DataFormat kind = data_format(path);
  const InputFile file(path);
  std::vector<ZipMember> members = {whole_file(file)};
  if (kind == DataFormat::kNpz) {
    members = with_context([&] { return printable(path); }, [&] { return list_zip(file); });
  } else if (kind != DataFormat::kNpy) {
    refuse("{} is not a NumPy .npy or .npz file", printable(path));
  }
  std::vector<ArrayReader> readers;
  for (const ZipMember& member : members) {
    if (member.name.ends_with(kNpySuffix)) readers.emplace_back(std::make_shared<Impl>(path, member));
  }
  if (readers.empty()) refuse("{} is a zip archive with no NumPy array in it", printable(path));
  return readers;
}

ArrayReader::ArrayReader(std::shared_ptr<Impl> impl) : impl_(std::move(impl)) {}
const std::string& ArrayReader::name() const { return impl_->name; }
DType ArrayReader::dtype() const { return impl_->dtype; }
const Ints& ArrayReader::shape() const { return impl_->shape; }
std::int64_t ArrayReader::rows_left() const { return impl_->rows_left; }
Tensor ArrayReader::read_rows(std::int64_t count) { return impl_->read_rows(count); }

std::vector<NamedTensor> read_arrays(const std::string& path) {
  std::vector<NamedTensor> arrays;
  for (ArrayReader& reader : ArrayReader::open(path)) {
    arrays.push_back({reader.name(), reader.read_rows(reader.rows_left())});
  }
  return arrays;
}

void write_npy(const std::string& path, const Tensor& tensor) {
  const auto [header, elements] = npy_parts(tensor);
  AtomicFile file(path);
  file.write(header);
  file.write(bytes_of(elements));
  file.commit();
}

void write_npz(const std::string& path, const std::vector<NamedTensor>& arrays) {
  ZipWriter archive(path);
  for (const NamedTensor& array : arrays) {
    const auto [header, elements] = npy_parts(array.tensor);
    archive.add(array.name + std::string(kNpySuffix), {header, bytes_of(elements)});
  }
  archive.commit();
}

Tensor concatenate_rows(const std::vector<Tensor>& parts) {
  if (parts.size() == 1) return parts[0];
  if (parts.empty() || parts[0].shape().empty()) refuse("only arrays with a batch dimension can be joined");
  Ints shape = parts[0].shape();
  shape[0] = 0;
  for (const Tensor& part : parts) {
    if (part.dtype() != parts[0].dtype() || part.shape().size() != shape.size() ||
        !std::equal(shape.begin() + 1, shape.end(), part.shape().begin() + 1)) {
      refuse("{} {} and {} {} cannot share a batch", to_string(parts[0].dtype()), to_string(parts[0].shape()),
             to_string(part.dtype()), to_string(part.shape()));
    }
    shape[0] += part.shape()[0];
  }
  Tensor joined(parts[0].dtype(), shape);
  char* next = joined.as<char>();
  for (const Tensor& part : parts) next = std::copy_n(part.as<char>(), part.bytes(), next);
  return joined;
}

}  // namespace kiln
