// What MXNet's and Paddle's formats come down to: a list of operations on named variables. Each reader fills a
// Network and brings a table of Rules, and `convert` does the rest.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "readers/reader.hpp"

namespace kiln::dataflow {

/// Towards zero and saturating; NaN gives 0.
std::int64_t truncated(double value);

/// Text, or a list of numbers in both forms. A single number or bool is a list of one.
struct Attribute {
  std::string text;
  std::vector<double> reals;
  Ints integers;

  void add_real(double value);
  void add_integer(std::int64_t value);
};

struct Operation;

/// A branch or a loop's body. It also sees the variables around it, except for those that are among its `arguments`.
struct Block {
  std::vector<int> arguments;
  std::vector<Operation> operations;
  std::vector<int> results;
};

struct Operation {
  std::string name, type;
  std::map<std::string, Attribute, std::less<>> attributes;
  /// Each operand is a list of variables: most have one, and one that is left out has none.
  std::vector<std::vector<int>> operands;
  std::vector<int> results;
  /// Why it cannot be converted although its type is known; this counts only if an output needs it.
  std::string problem;
  /// JSON from which its framework can make it again; empty if it cannot be left to the fallback.
  std::string source;
  std::vector<Block> blocks;
};

struct Variable {
  std::string name;
  int producer = -1;  ///< The position of its operation in its block; 0 for an argument of a block.
  DType dtype = DType::kFloat32;
  std::optional<Ints> shape;  ///< As declared or guessed, with -1 for an open size.
  std::string format;
  bool is_parameter = false;
  std::optional<Tensor> data;
};

struct Network {
  /// Those with no producer that are not parameters are the inputs, in order.
  std::vector<Variable> variables;
  /// Each comes after the producers of its operands.
  std::vector<Operation> operations;
  std::vector<std::pair<std::string, int>> outputs;
  /// Where parameters were looked for, for the message about one that is missing.
  std::string parameter_source;

  static void check_variable_count(std::int64_t count);
  int add_variable(Variable variable);
};

class Call;

/// How to build one op.
struct Rule {
  using One = Value (*)(Builder&, const Call&);
  using Many = std::vector<Value> (*)(Builder&, const Call&);

  /// `types` lists the op's names, with '|' between. `slots` is for a format that names its operands and results.
  Rule(const char* op_types, One build, const char* op_slots = "") : types(op_types), slots(op_slots), one(build) {}
  Rule(const char* op_types, Many build, const char* op_slots = "") : types(op_types), slots(op_slots), many(build) {}

  std::string_view types, slots;
  One one = nullptr;
  Many many = nullptr;
};

class RuleTable {
 public:
  RuleTable(std::initializer_list<std::vector<Rule>> families);
  /// Null for an unknown op.
  const Rule* find(std::string_view type) const;
  std::vector<std::string> types() const;

 private:
  std::map<std::string_view, Rule> rules_;
};

/// The parts of `text` between `separator`s, without empty ones.
std::vector<std::string_view> words(std::string_view text, char separator);

/// Builds what the wanted outputs need, cutting the network where the settings say.
void convert(const Network& network, const RuleTable& rules, const char* framework, ReadContext& context);

}  // namespace kiln::dataflow
