#include "cli/parser.hpp"

#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <charconv>
#include <cmath>
#include <cstdio>

#include "support/format.hpp"

namespace kiln::cli {
namespace {

std::string key_of(const Option& option) { return option.names.substr(option.names.rfind(',') + 1); }

CLI::Option* declare(CLI::App& app, const Option& option) {
  const bool positional = !option.names.starts_with('-');
  CLI::Option* declared = positional || !option.syntax.empty()
                              ? app.add_option(option.names, CLI::callback_t(), option.help)->type_name(option.syntax)
                              : app.add_flag(option.names, option.help);
  if (!positional) declared->multi_option_policy(CLI::MultiOptionPolicy::TakeAll)->group(option.group);
  return declared->required(option.required);
}

/// A misspelt flag takes its value for a positional argument, so it is reported before anything else.
void refuse_unknown_flags(const Usage& usage, const std::vector<std::string>& unused) {
  std::vector<std::string> known;
  for (const Option& option : usage.options) known.push_back(key_of(option));
  for (const std::string& word : unused) {
    const std::string flag = word.substr(0, word.find('='));
    if (!flag.starts_with('-') || flag == "--") continue;
    throw UsageError(format("there is no flag {}.{}", printable(flag), suggestion(flag, known)));
  }
}

}  // namespace

std::optional<Arguments> parse(const Usage& usage, const std::vector<std::string>& words) {
  CLI::App app(usage.summary, "kiln " + usage.command);
  app.footer(usage.footer)->get_formatter()->column_width(34);
  std::vector<const CLI::Option*> declared;
  for (const Option& option : usage.options) declared.push_back(declare(app, option));
  try {
    app.parse(std::vector<std::string>(words.rbegin(), words.rend()));
  } catch (const CLI::CallForHelp&) {
    std::fputs(app.help().c_str(), stdout);
    return std::nullopt;
  } catch (const CLI::Error& error) {
    refuse_unknown_flags(usage, app.remaining());
    throw UsageError(printable(error.what()));
  }
  Arguments arguments;
  for (std::size_t index = 0; index < declared.size(); ++index) {
    if (declared[index]->count() > 0) arguments.values[key_of(usage.options[index])] = declared[index]->results();
  }
  return arguments;
}

bool Arguments::on(const std::string& name) const {
  const std::string value = has(name) ? lowercase(values.at(name).back()) : "false";
  if (value == "true" || value == "1" || value == "yes") return true;
  if (value == "false" || value == "0" || value == "no") return false;
  throw UsageError(format("{} takes no value", name));
}

std::vector<std::string> Arguments::all(const std::string& name) const {
  return has(name) ? values.at(name) : std::vector<std::string>();
}

std::string Arguments::text(const std::string& name, const std::string& unset) const {
  if (!has(name)) return unset;
  if (values.at(name).size() > 1) throw UsageError(format("{} is given more than once", name));
  return values.at(name).front();
}

double Arguments::number(const std::string& name, double unset) const {
  if (!has(name)) return unset;
  const std::string word = text(name);
  double value = 0;
  const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), value);
  if (error != std::errc() || end != word.data() + word.size() || !std::isfinite(value) || value < 0) {
    throw UsageError(format("{} takes a number that is not negative, not '{}'", name, printable(word)));
  }
  return value;
}

std::int64_t Arguments::count(const std::string& name, std::int64_t unset, std::int64_t max) const {
  if (!has(name)) return unset;
  const double value = number(name, 0);
  if (value < 1 || value > static_cast<double>(max) || value != std::floor(value)) {
    throw UsageError(format("{} takes a whole number from 1 to {}", name, max));
  }
  return static_cast<std::int64_t>(value);
}

}  // namespace kiln::cli
