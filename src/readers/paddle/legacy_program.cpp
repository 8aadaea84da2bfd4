// The ProgramDesc protocol buffer of Paddle 1 and 2.
#include <algorithm>
#include <charconv>
#include <set>
#include <utility>

#include "ir/limits.hpp"
#include "readers/paddle/formats.hpp"
#include "readers/paddle/rules.hpp"
#include "readers/protobuf.hpp"

namespace kiln::paddle {
namespace {

// Field numbers, and two kinds of variable.
constexpr int kProgramBlocks = 1, kProgramVersion = 4, kBlockVariables = 3, kBlockOps = 4;
constexpr int kVariableName = 1, kVariableType = 2, kVariablePersistable = 3, kTypeKind = 1, kTypeDense = 3,
              kDenseTensorKind = 7, kTensorArrayKind = 13;
constexpr int kOpInputs = 1, kOpOutputs = 2, kOpType = 3, kOpAttributes = 4;

using Slots = std::map<std::string, std::vector<std::string>, std::less<>>;

Slots read_slots(const Message& op, int field) {
  Slots slots;
  for (const Message& slot : op.messages(field)) {
    if (slot.has(2)) slots[slot.string(1)] = slot.strings(2);
  }
  return slots;
}

/// Whichever of its value fields is set.
Attribute read_legacy_attribute(const Message& message) {
  Attribute attribute{message.string(5)};
  const auto add_numbers = [&](const Message& from, std::initializer_list<int> integers,
                               std::initializer_list<int> doubles) {
    for (const int field : integers) {
      for (const std::int64_t value : from.integers(field)) attribute.add_integer(value);
    }
    for (const int field : doubles) {
      for (const double value : from.float64s(field)) attribute.add_real(value);
    }
  };
  add_numbers(message, {3, 6, 10, 11, 12, 13, 15}, {16, 19});
  for (const int field : {4, 7}) {
    for (const float value : message.float32s(field)) attribute.add_real(value);
  }
  for (const int field : {20, 21}) {
    for (const Message& scalar : message.messages(field)) add_numbers(scalar, {2, 3}, {4});
  }
  return attribute;
}

std::string hexadecimal(std::string_view bytes) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string text;
  for (const unsigned char byte : bytes) text += {kDigits[byte / 16], kDigits[byte % 16]};
  return text;
}

class LegacyReader {
 public:
  LegacyReader(const Message& program, const RuleTable& rules)
      : rules_(rules),
        version_(program.message(kProgramVersion).integer(1)),
        blocks_(program.messages(kProgramBlocks)),
        is_read_(blocks_.size()) {
    if (blocks_.empty()) refuse("its program is empty");
    for (const Message& block : blocks_) {
      for (const Message& variable : block.messages(kBlockVariables)) declare(variable);
    }
    const std::vector<Message> ops = blocks_[0].messages(kBlockOps);
    for (const auto& [column, name] : ports(ops, "feed", kOpOutputs)) lookup(name);
    for (const Message& op : ops) {
      if (op.text(kOpType) != "feed" && op.text(kOpType) != "fetch") add_operation(op);
    }
    for (const auto& [column, name] : ports(ops, "fetch", kOpInputs)) network.outputs.emplace_back(name, lookup(name));
    network.operations = std::move(operations_);
  }

  Network network;

 private:
  void declare(const Message& message) {
    const Message type = message.message(kVariableType), tensor = type.message(kTypeDense).message(1);
    const std::string name = message.string(kVariableName);
    if (type.integer(kTypeKind) == kTensorArrayKind) arrays_.insert(name);
    if (type.integer(kTypeKind) != kDenseTensorKind || declared_.contains(name)) return;
    const std::optional<DType> dtype = dtype_of_code(tensor.integer(1));
    if (!dtype) refuse("the type of '{}', number {}, is not supported", printable(name), tensor.integer(1));
    declared_[name] = {.name = name,
                       .dtype = *dtype,
                       .shape = tensor.integers(2),
                       .is_parameter = message.integer(kVariablePersistable) != 0};
    // Even one that nothing reads has its record in the parameter file.
    if (declared_[name].is_parameter) lookup(name);
  }

  /// The variables of the feeds or fetches, by column.
  static std::multimap<std::int64_t, std::string> ports(const std::vector<Message>& ops, std::string_view type,
                                                        int field) {
    std::multimap<std::int64_t, std::string> names;
    for (const Message& op : ops) {
      if (op.text(kOpType) != type) continue;
      std::int64_t column = 0;
      for (const Message& attribute : op.messages(kOpAttributes))
        column = attribute.text(1) == "col" ? attribute.integer(3) : column;
      names.emplace(column, op.message(field).string(2));
    }
    return names;
  }

  int add_version(const std::string& name, int producer) {
    const auto found = declared_.find(name);
    Variable variable = found == declared_.end() ? Variable{name} : found->second;
    variable.producer = producer;
    variable.is_parameter &= producer < 0;
    return network.add_variable(std::move(variable));
  }

  /// A name may be assigned many times, and means what was assigned last.
  int lookup(const std::string& name) {
    if (arrays_.contains(name)) assign_if_new(name);
    const auto found = latest_.find(name);
    return found != latest_.end() ? found->second : latest_[name] = add_version(name, -1);
  }

  void assign_if_new(const std::string& name) {
    if (latest_.contains(name)) return;
    Operation operation{name, arrays_.contains(name) ? "create_array" : kUnassigned};
    add_results(operation, {name});
    operations_.push_back(std::move(operation));
  }

  /// `results` are the names whose last values it gives.
  Block read_block(std::int64_t index, const std::vector<std::string>& results) {
    if (index < 1 || index >= std::ssize(blocks_) || is_read_[index])
      refuse("its block {} is missing or used twice", index);
    if (++depth_ > kMaxNesting) refuse("blocks nest more than {} deep", kMaxNesting);
    is_read_[index] = true;
    std::vector<Operation> outer = std::exchange(operations_, {});
    const std::map<std::string, int> before = latest_;
    for (const Message& op : blocks_[index].messages(kBlockOps)) add_operation(op);
    Block block;
    for (const std::string& name : results) block.results.push_back(lookup(name));
    block.operations = std::exchange(operations_, std::move(outer));
    latest_ = before;
    --depth_;
    return block;
  }

  /// A while or a conditional_block, in the form of PIR's while or if: what its block assigns becomes its results.
  void add_control_flow(Operation operation, const std::vector<std::string>& condition,
                        std::vector<std::string> assigned) {
    const Ints& block = operation.attributes["sub_block"].integers;
    if (condition.size() != 1 || block.size() != 1) refuse("a '{}' lacks its condition or its block", operation.type);
    if (operation.attributes["is_scalar_condition"].integers == Ints{0})
      operation.problem = "its condition is not a scalar";
    const bool loops = operation.type == "while";
    if (loops && std::ranges::count(assigned, condition[0]) == 0) assigned.push_back(condition[0]);
    std::vector<int> before;
    for (const std::string& name : assigned) assign_if_new(name), before.push_back(lookup(name));
    add_operand(operation, condition);
    operation.name = format("{}_{}", operation.type, block[0]);
    operation.blocks.push_back(read_block(block[0], assigned));
    if (Block& body = operation.blocks[0]; loops) {
      operation.operands.push_back(body.arguments = before);
      const int next = body.results[std::ranges::find(assigned, condition[0]) - assigned.begin()];
      body.results.insert(body.results.begin(), next);
    } else {
      operation.blocks.push_back({.results = before});
    }
    add_results(operation, assigned);
    operations_.push_back(std::move(operation));
  }

  void add_operation(const Message& op) {
    Operation operation{.type = op.string(kOpType)};
    Slots inputs = read_slots(op, kOpInputs), outputs = read_slots(op, kOpOutputs);
    for (const Message& attribute : op.messages(kOpAttributes)) {
      // An attribute may be held in variables, which makes it a slot.
      for (const int field : {17, 18}) {
        if (attribute.has(field)) inputs[attribute.string(1)] = attribute.strings(field);
      }
      operation.attributes[attribute.string(1)] = read_legacy_attribute(attribute);
    }
    modernize(operation);
    if (operation.type == "while" || operation.type == "conditional_block") {
      return add_control_flow(std::move(operation), take_slot(inputs, "Condition|Cond"), outputs["Out"]);
    }
    if (operation.type == "write_to_array") inputs["Array"] = outputs["Out"];

    operation.source = format(R"({{"op":"{}","version":{}}})", hexadecimal(op.encoded()), version_);
    const Rule* rule = rules_.find(operation.type);
    const std::string_view signature = rule && !rule->slots.empty() ? rule->slots : "X";
    const std::size_t arrow = signature.find('>');
    for (const std::string_view slot : words(signature.substr(0, arrow), ' '))
      add_operand(operation, take_slot(inputs, slot));
    for (const auto& [slot, names] : inputs) {
      operation.problem = format("its input '{}' is not supported", printable(slot));
      add_operand(operation, names);
    }
    for (const std::string_view slot :
         words(arrow == std::string_view::npos ? "Out" : signature.substr(arrow + 1), ' ')) {
      const std::vector<std::string> names = take_slot(outputs, slot);
      if (rule || !names.empty() || outputs.empty())
        add_results(operation, names.empty() ? std::vector<std::string>(1) : names);
    }
    // The other results are for training; those that update a parameter leave it as it is at inference.
    for (auto& [slot, names] : outputs) {
      std::erase_if(names, [&](const std::string& name) {
        return rule && declared_.contains(name) && declared_[name].is_parameter;
      });
      add_results(operation, names);
    }
    operation.name = network.variables[operation.results[0]].name;
    for (std::size_t i = 1; operation.name.empty() && i < operation.results.size(); ++i)
      operation.name = network.variables[operation.results[i]].name;
    operations_.push_back(std::move(operation));
  }

  /// Where a name or a bound means something else than it does in PIR, or a value is text.
  static void modernize(Operation& operation) {
    constexpr std::string_view kChanged[] = {"slice", "strided_slice", "set_value", "equal", "not_equal"};
    if (std::ranges::count(kChanged, operation.type) > 0) (operation.attributes["is_legacy"] = {}).add_integer(1);
    constexpr std::pair<std::string_view, const char*> kRenamed[] = {
        {"sum", "add_n"}, {"expand", "tile"}, {"set_value", "set_value_with_tensor"}};
    for (const auto& [old, current] : kRenamed) operation.type = operation.type == old ? current : operation.type;
    const auto exact = operation.attributes.find("str_value");
    if (exact == operation.attributes.end() || exact->second.text.empty()) return;
    const char *first = exact->second.text.data(), *last = first + exact->second.text.size();
    std::int64_t whole = 0;
    double real = 0;
    if (const auto parsed = std::from_chars(first, last, whole); parsed.ptr == last && parsed.ec == std::errc()) {
      (operation.attributes["value"] = {}).add_integer(whole);
    } else if (std::from_chars(first, last, real).ptr == last) {
      (operation.attributes["value"] = {}).add_real(real);
    }
  }

  /// Removes every slot of these names, and returns the first that is filled.
  static std::vector<std::string> take_slot(Slots& slots, std::string_view alternatives) {
    std::vector<std::string> names;
    for (const std::string_view slot : words(alternatives, '|')) {
      const auto found = slots.find(slot);
      if (found == slots.end()) continue;
      if (names.empty()) names = found->second;
      slots.erase(found);
    }
    return names;
  }

  void add_operand(Operation& operation, const std::vector<std::string>& names) {
    operation.operands.emplace_back();
    for (const std::string& name : names) operation.operands.back().push_back(lookup(name));
  }

  void add_results(Operation& operation, const std::vector<std::string>& names) {
    for (const std::string& name : names) {
      operation.results.push_back(latest_[name] = add_version(name, static_cast<int>(operations_.size())));
    }
  }

  const RuleTable& rules_;
  std::int64_t version_;
  std::map<std::string, Variable> declared_;
  std::set<std::string> arrays_;
  std::map<std::string, int> latest_;
  std::vector<Message> blocks_;
  std::vector<bool> is_read_;
  std::vector<Operation> operations_;  ///< Of the block being read.
  int depth_ = 0;
};

}  // namespace

bool is_legacy_program(std::string_view bytes) {
  // The first block has the index 0, and then its parent's.
  const std::vector<FieldHead> fields = leading_fields(bytes, 1);
  return !fields.empty() && fields[0].number == kProgramBlocks && fields[0].delimited &&
         fields[0].payload.starts_with(std::string_view("\x08\x00\x10", 3));
}

Network read_legacy_program(std::string_view bytes, const RuleTable& rules) {
  return LegacyReader(Message(bytes), rules).network;
}

}  // namespace kiln::paddle
