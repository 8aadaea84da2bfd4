// Parameter records. They carry no names, so each is checked against the variable that it is taken to be.
#include <algorithm>
#include <set>

#include "readers/dataflow/model_files.hpp"
#include "readers/paddle/formats.hpp"
#include "readers/paddle/rules.hpp"
#include "readers/protobuf.hpp"

namespace kiln::paddle {
namespace {

Tensor read_record(ByteCursor& file) {
  const auto expect_version = [&] {
    if (file.read<std::uint32_t>() != 0) refuse("it is damaged, or is not a Paddle inference parameter file");
  };
  expect_version();
  for (auto levels = file.read<std::uint64_t>(); levels > 0; --levels) file.take(file.read<std::uint64_t>());
  expect_version();
  const Bytes description = file.take(file.read<std::uint32_t>());
  const Message type(description.text());
  const std::optional<DType> dtype = dtype_of_code(type.integer(1));
  if (!dtype) unsupported(format("a parameter of type {}", type.integer(1)));
  return file.take_tensor(*dtype, type.integers(2));
}

void assign_parameter(Variable& variable, const Tensor& data) {
  const Ints declared = variable.shape.value_or(data.shape());
  const auto fits = [](std::int64_t wanted, std::int64_t size) { return wanted < 0 || wanted == size; };
  // Older programs make no difference between a scalar and a vector of one.
  const bool single = data.size() == 1 && (declared.empty() || declared == Ints{1});
  if (!single && !std::equal(declared.begin(), declared.end(), data.shape().begin(), data.shape().end(), fits)) {
    refuse("the program declares '{}' as {}, but its parameter is {}: they are not of one model",
           printable(variable.name), to_string(declared), to_string(data.shape()));
  }
  // Quantised weights may be stored as the integers that the program holds in floats.
  if (data.dtype() != variable.dtype && data.dtype() != DType::kInt8 &&
      !(is_float(data.dtype()) && is_float(variable.dtype))) {
    refuse("the program declares '{}' as {}, but its parameter is {}", printable(variable.name),
           to_string(variable.dtype), to_string(data.dtype()));
  }
  variable.data =
      (data.dtype() == variable.dtype ? data : data.cast(variable.dtype)).reshaped(single ? declared : data.shape());
}

std::map<std::string_view, Variable*> parameters_by_name(Network& network) {
  std::map<std::string_view, Variable*> parameters;
  for (Variable& variable : network.variables) {
    if (variable.is_parameter) parameters.emplace(variable.name, &variable);
  }
  return parameters;
}

}  // namespace

std::optional<DType> dtype_of_code(std::int64_t code) {
  using enum DType;
  constexpr DType kFromZero[] = {kBool, kInt16, kInt32, kInt64, kFloat16, kFloat32, kFloat64};
  constexpr DType kFromTwenty[] = {kUInt8, kInt8, kBFloat16};
  if (code >= 0 && code < std::ssize(kFromZero)) return kFromZero[code];
  if (code >= 20 && code < 20 + std::ssize(kFromTwenty)) return kFromTwenty[code - 20];
  return std::nullopt;
}

bool is_params_file(std::string_view bytes) {
  // Two versions and a count that are all zero, a short length, and then the type's field.
  return bytes.size() > 21 && bytes.find_first_not_of('\0') == 16 &&
         bytes.substr(17, 4) == std::string_view("\0\0\0\x08", 4);
}

std::vector<std::string> parameter_names(const Network& network) {
  std::set<std::string> names;
  for (const Variable& variable : network.variables) {
    if (variable.is_parameter) names.insert(variable.name);
  }
  return {names.begin(), names.end()};
}

std::map<std::string, Tensor> read_combined_params(const Bytes& file, const std::vector<std::string>& names) {
  ByteCursor cursor(file);
  std::map<std::string, Tensor> arrays;
  for (const std::string& name : names) {
    if (cursor.at_end()) refuse("it ends before '{}': it is cut short, or belongs to another model", printable(name));
    arrays.emplace(name, read_record(cursor));
  }
  if (!cursor.at_end()) refuse("it holds more parameters than the program has: they are not of one model");
  return arrays;
}

void load_separate_params(Network& network, const std::string& folder) {
  for (const auto& [name, variable] : parameters_by_name(network)) {
    if (!is_file(format("{}/{}", folder, name))) continue;
    ByteCursor cursor(Bytes::read(path_inside(folder, variable->name)));
    with_context([&] { return format("'{}'", printable(name)); },
                 [&] { assign_parameter(*variable, read_record(cursor)); });
  }
}

void load_param_arrays(Network& network, const std::map<std::string, Tensor>& arrays) {
  for (const auto& [name, variable] : parameters_by_name(network)) {
    if (const auto found = arrays.find(variable->name); found != arrays.end())
      assign_parameter(*variable, found->second);
  }
}

}  // namespace kiln::paddle
