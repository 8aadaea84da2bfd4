// The JSON program of Paddle 3.
#include <algorithm>
#include <cmath>
#include <set>
#include <utility>

#include "ir/limits.hpp"
#include "readers/dataflow/json.hpp"
#include "readers/paddle/formats.hpp"
#include "readers/paddle/rules.hpp"

namespace kiln::paddle {
namespace {

/// "conv2d" for "1.conv2d": the number is a dialect.
std::string without_dialect(const std::string& name) { return name.substr(name.find('.') + 1); }

/// Gathers the numbers and the text of a value, however deeply it is tagged and nested.
void flatten_attribute(const Json& json, Attribute& attribute) {
  if (json.is_string()) {
    attribute.text = as_text(json);
  } else if (json.is_number_float()) {
    attribute.add_real(json.get<double>());
  } else if (json.is_number() || json.is_boolean()) {
    attribute.add_integer(as_whole(json));
  } else if (json.contains("VD")) {
    attribute.add_real(json["VD"] == "INF" ? INFINITY : json["VD"] == "-INF" ? -INFINITY : NAN);
  } else if (json.contains("D")) {
    flatten_attribute(json["D"], attribute);
  } else if (json.is_array()) {
    for (const Json& item : json) flatten_attribute(item, attribute);
  }
}

std::optional<DType> pir_element_type(const std::string& tag) {
  using enum DType;
  constexpr std::pair<std::string_view, DType> kTypes[] = {
      {"0.t_f32", kFloat32}, {"0.t_f16", kFloat16}, {"0.t_bf16", kBFloat16}, {"0.t_f64", kFloat64},
      {"0.t_i8", kInt8},     {"0.t_ui8", kUInt8},   {"0.t_i16", kInt16},     {"0.t_i32", kInt32},
      {"0.t_i64", kInt64},   {"0.t_bool", kBool}};
  for (const auto& [name, dtype] : kTypes) {
    if (name == tag) return dtype;
  }
  return std::nullopt;
}

class PirReader {
 public:
  explicit PirReader(const Json& root) : version_(as_whole(root.at("base_code").value("version", Json(1)))) {
    network.operations = read_block(root.at("program").at("regions").at(0)).operations;
    std::stable_sort(fetches_.begin(), fetches_.end(), [](const auto& a, const auto& b) { return a.first < b.first; });
    for (const auto& [column, output] : fetches_) network.outputs.push_back(output);
  }

  Network network;

 private:
  using Lists = std::map<std::int64_t, std::vector<int>>;  ///< The variables of each of the program's values.

  Block read_block(const Json& region) {
    const Json& json = region.at("blocks").at(0);
    Block outer = std::exchange(block_, {});
    for (std::size_t i = 0; json.contains("args") && i < json.at("args").size(); ++i) {
      values_[as_whole(json.at("args").at(i).at("#"))] = {block_.arguments.emplace_back(network.add_variable({"", 0}))};
    }
    for (const Json& op : as_list(json.at("ops"))) add_op(op);
    return std::exchange(block_, std::move(outer));
  }

  /// What a block changes in place, as it does an array, becomes one more result. Returns the ids of those values.
  Ints read_blocks(Operation& operation, const Json& regions) {
    const Lists before = values_;
    std::vector<Lists> after;
    for (const Json& region : as_list(regions)) {
      operation.blocks.push_back(read_block(region));
      after.push_back(std::exchange(values_, before));
    }
    Ints changed;
    for (const auto& entry : before) {
      const auto keeps_it = [&](const Lists& lists) { return lists.at(entry.first) == entry.second; };
      if (entry.second.size() != 1 || std::ranges::all_of(after, keeps_it)) continue;
      changed.push_back(entry.first);
      for (std::size_t i = 0; i < after.size(); ++i) operation.blocks[i].results.push_back(after[i][entry.first].at(0));
      if (operation.type != "while") continue;
      operation.operands.push_back(entry.second);
      operation.blocks[0].arguments.push_back(entry.second[0]);
    }
    return changed;
  }

  void add_op(const Json& op) {
    const std::string& tag = as_text(op.at("#"));
    if (tag == "p") return add_parameter(op);
    Operation operation{.type = without_dialect(tag)};
    for (const Json& entry : as_list(op.at("A")))
      flatten_attribute(entry.at("AT"), operation.attributes[as_text(entry.at("N"))]);
    for (const Json& operand : as_list(op.at("I"))) {
      // Lists may be joined to each other, and so double with each op.
      operand_count_ += std::ssize(operation.operands.emplace_back(lookup(as_whole(operand.at("%")))));
      if (operand_count_ > 8 * kMaxNodes) refuse("its lists expand to more than {} operands", 8 * kMaxNodes);
    }
    const std::vector<Json>& results = as_list(op.at("O"));

    if (tag == "1.data" || tag == "1.feed")
      return add_source(operation.attributes["name"].text, op.at("O").at(0), is_persistable(op));
    if (tag == "2.yield") {
      for (const std::vector<int>& operand : operation.operands)
        std::ranges::copy(operand, std::back_inserter(block_.results));
      return;
    }
    if (tag == "1.fetch") {
      const Ints& column = operation.attributes["col"].integers;
      return fetches_.push_back(
          {column.empty() ? 0 : column[0], {operation.attributes["name"].text, member(operation, 0)}});
    }
    // Lists exist only while the program is read.
    if (tag == "0.combine") {
      std::vector<int>& list = values_[as_whole(op.at("O").at(0).at("%"))];
      lists_.insert(as_whole(op.at("O").at(0).at("%")));
      for (const std::vector<int>& part : operation.operands) list.insert(list.end(), part.begin(), part.end());
    } else if (tag == "0.split" || tag == "0.slice") {
      const Ints& index = operation.attributes["index"].integers;
      for (std::size_t i = 0; i < results.size(); ++i)
        values_[as_whole(results[i].at("%"))] = {member(operation, index.empty() ? i : index[0])};
    } else {
      add_operation(std::move(operation), op);
    }
  }

  /// One that is not persistable, such as the state of an RNN's dropout, has no record, and inference never reads it.
  void add_parameter(const Json& op) {
    if (op.contains("OA") && as_whole(op.at("OA").at(0)) == 0) {
      values_[as_whole(op.at("O").at("%"))] = {};
    } else {
      add_source(as_text(op.at("A").at(3)), op.at("O"), true);
    }
  }

  void add_operation(Operation operation, const Json& op) {
    if (!op.contains("regions")) operation.source = source_of(op);
    const bool in_place = operation.type.ends_with('_');
    if (in_place) operation.type.pop_back();
    operation.name = format("{}_{}", operation.type, counts_[operation.type]++);
    const Ints changed_by_blocks = op.contains("regions") ? read_blocks(operation, op.at("regions")) : Ints();
    const auto position = static_cast<int>(block_.operations.size());
    for (const Json& result : as_list(op.at("O"))) {
      std::vector<int>& list = values_[as_whole(result.at("%"))] = {};
      const Json& type = result.at("TT");
      if (as_text(type.at("#")) == "0.t_vec") lists_.insert(as_whole(result.at("%")));
      for (const Json& each :
           as_text(type.at("#")) == "0.t_vec" ? std::span(as_list(type.at("D"))) : std::span(&type, 1)) {
        Variable variable = typed_variable(each, operation.problem);
        variable.name =
            operation.results.empty() ? operation.name : format("{}:{}", operation.name, operation.results.size());
        variable.producer = position;
        list.push_back(operation.results.emplace_back(network.add_variable(std::move(variable))));
      }
    }
    for (const std::int64_t id : changed_by_blocks) {
      const std::string name = format("{}:{}", operation.name, operation.results.size());
      values_[id] = {operation.results.emplace_back(network.add_variable({name, position}))};
    }
    // Whoever reads the operand of an in-place op later sees its result. BatchNorm changes only its statistics.
    const std::size_t changed = operation.type == "assign_out" ? 1 : 0;
    if (in_place && !operation.type.ends_with("batch_norm") && !operation.type.ends_with("quantize_linear") &&
        changed < operation.operands.size() && operation.operands[changed].size() == 1 && !operation.results.empty() &&
        keeps_shape(operation.operands[changed][0], operation.results[0])) {
      values_[as_whole(op.at("I").at(changed).at("%"))] = {operation.results[0]};
    }
    block_.operations.push_back(std::move(operation));
  }

  bool keeps_shape(int before, int after) const {
    return !network.variables[before].shape || network.variables[before].shape == network.variables[after].shape;
  }

  std::string source_of(const Json& op) const {
    Json are_lists = Json::array();
    for (const Json& operand : as_list(op.at("I"))) are_lists.push_back(lists_.contains(as_whole(operand.at("%"))));
    return one_line({{"op", op}, {"lists", are_lists}, {"pir_version", version_}});
  }

  static Variable typed_variable(const Json& type, std::string& problem) {
    Variable variable;
    if (as_text(type.at("#")) != "0.t_dtensor") return variable;
    const std::string& element = as_text(type.at("D").at(0).at("#"));
    if (!pir_element_type(element)) problem = format("the type '{}' is not supported", printable(element));
    variable.dtype = pir_element_type(element).value_or(DType::kFloat32);
    variable.shape.emplace();
    for (const Json& size : as_list(type.at("D").at(1))) variable.shape->push_back(as_whole(size));
    return variable;
  }

  static bool is_persistable(const Json& op) {
    for (const Json& flag : op.value("OA", Json::array())) {
      if (as_text(flag.at("N")) == "persistable") return as_whole(flag.at("AT").at("D").at(0).at("D")) != 0;
    }
    return false;
  }

  void add_source(const std::string& name, const Json& result, bool is_parameter) {
    const auto [known, is_new] = sources_.emplace(name, static_cast<int>(network.variables.size()));
    values_[as_whole(result.at("%"))] = {known->second};
    if (!is_new) return;
    std::string problem;
    Variable variable = typed_variable(result.at("TT"), problem);
    if (!problem.empty()) refuse("'{}': {}", printable(name), problem);
    variable.name = name;
    variable.is_parameter = is_parameter;
    network.add_variable(std::move(variable));
  }

  std::vector<int> lookup(std::int64_t id) const {
    if (id == 0) return {};
    const auto found = values_.find(id);
    if (found == values_.end()) refuse("an op reads value {}, which no op before it makes", id);
    return found->second;
  }

  static int member(const Operation& operation, std::size_t index) {
    if (operation.operands.empty() || index >= operation.operands[0].size())
      refuse("a '{}' lacks its operand", printable(operation.type));
    return operation.operands[0][index];
  }

  Block block_;  ///< The one being read.
  Lists values_;
  std::int64_t version_;
  std::set<std::int64_t> lists_;  ///< The values that are lists, which may be of one.
  std::map<std::string, int> sources_, counts_;
  std::int64_t operand_count_ = 0;
  std::vector<std::pair<std::int64_t, std::pair<std::string, int>>> fetches_;
};

}  // namespace

bool is_pir_program(std::string_view bytes) {
  return starts_as_json_object(bytes) && bytes.find("\"base_code\"") != std::string_view::npos &&
         bytes.find("\"pir\"") != std::string_view::npos;
}

Network read_pir_program(std::string_view json) {
  return read_json_network(json, [](const Json& root) { return PirReader(root).network; });
}

}  // namespace kiln::paddle
