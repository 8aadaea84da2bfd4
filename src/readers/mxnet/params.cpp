// The .params file: a header, the arrays, and then their names.
#include "readers/dataflow/model_files.hpp"
#include "readers/mxnet/formats.hpp"
#include "support/format.hpp"

namespace kiln::mxnet {
namespace {

constexpr std::string_view kListMagic("\x12\x01\0\0\0\0\0\0", 8);
constexpr std::uint32_t kArrayV1 = 0xF993FAC8, kArrayV2 = 0xF993FAC9, kArrayV3 = 0xF993FACA;

/// Empty for an array that was never given a shape.
std::optional<Tensor> read_array(dataflow::ByteCursor& file) {
  // The oldest arrays have no magic number, and start with their rank.
  const auto magic = file.read<std::uint32_t>();
  const bool is_oldest = magic < kArrayV1 || magic > kArrayV3;
  if ((magic == kArrayV2 || magic == kArrayV3) && file.read<std::int32_t>() != 0) {
    refuse("it holds a sparse array. Save it again after tostype('default')");
  }
  const std::int64_t rank = is_oldest ? std::int64_t{magic} : file.read<std::int32_t>();
  if (rank < (magic == kArrayV3 ? 0 : 1)) return std::nullopt;
  Ints shape;
  while (std::ssize(shape) < rank) shape.push_back(is_oldest ? file.read<std::uint32_t>() : file.read<std::int64_t>());
  file.take(8);  // The device that it was on.
  return file.take_tensor(dtype_of_code(file.read<std::int32_t>()), shape);
}

}  // namespace

bool is_params_file(std::string_view bytes) { return bytes.starts_with(kListMagic); }

Parameters read_params(const Bytes& bytes) {
  if (!is_params_file(bytes.text())) refuse("it is not an MXNet .params file");
  dataflow::ByteCursor file(bytes);
  file.take(16);
  std::vector<std::optional<Tensor>> arrays;
  for (auto count = file.read<std::uint64_t>(); count > 0; --count) arrays.push_back(read_array(file));
  const auto name_count = file.read<std::uint64_t>();
  if (name_count != arrays.size()) refuse("it has {} arrays and {} names for them", arrays.size(), name_count);
  Parameters parameters;
  for (const std::optional<Tensor>& array : arrays) {
    const std::string name(file.take(file.read<std::uint64_t>()).text());
    if (array) parameters[without_role(name)] = *array;
  }
  return parameters;
}

std::string without_role(const std::string& name) {
  return name.starts_with("arg:") || name.starts_with("aux:") ? name.substr(4) : name;
}

DType dtype_of_code(std::int64_t code) {
  using enum DType;
  constexpr DType kByCode[] = {kFloat32, kFloat64, kFloat16, kUInt8,  kInt32,  kInt8,    kInt64,
                               kBool,    kInt16,   kUInt16,  kUInt32, kUInt64, kBFloat16};
  if (code < 0 || code >= std::ssize(kByCode)) refuse("{} is not one of MXNet's element types", code);
  return kByCode[code];
}

}  // namespace kiln::mxnet
