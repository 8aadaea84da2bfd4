// Command lines: what a command accepts, and what it was given.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

namespace kiln::cli {

/// A wrong command line: exit status 2.
class UsageError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

struct Option {
  /// "MODEL" for a positional argument; "--name" or "-n,--name" for a flag. `Arguments` knows it by the last name.
  std::string names;
  std::string syntax;  ///< How a flag's value is written; empty for a switch.
  std::string help;
  bool required = false;
  std::string group = "Options";  ///< Its heading in the help; empty hides it.
};

struct Arguments {
  std::map<std::string, std::vector<std::string>> values;

  bool has(const std::string& name) const { return values.contains(name); }
  /// Whether a switch is on: given, and not as `--name=false`.
  bool on(const std::string& name) const;
  /// Every use of a flag that may be repeated.
  std::vector<std::string> all(const std::string& name) const;
  /// These refuse a flag that is given twice, and numbers outside their range.
  std::string text(const std::string& name, const std::string& unset = "") const;
  double number(const std::string& name, double unset) const;
  std::int64_t count(const std::string& name, std::int64_t unset, std::int64_t max = 1'000'000'000) const;
};

struct Usage {
  std::string command, summary, footer;
  std::vector<Option> options;
};

/// Gives nothing if the words ask for the help, which it then prints.
std::optional<Arguments> parse(const Usage& usage, const std::vector<std::string>& words);

}  // namespace kiln::cli
