#include <algorithm>
#include <csignal>
#include <cstdio>
#include <new>

#include "cli/command.hpp"
#include "cli/settings.hpp"
#include "kiln/kiln.hpp"
#include "support/format.hpp"
#include "support/job_files.hpp"
#include "support/table.hpp"
#include "support/text.hpp"

namespace kiln::cli {
namespace {

constexpr int kFailed = 1, kBadUsage = 2;

std::vector<Command> commands() {
  return {
      build_command(),    //
      run_command(),      //
      bench_command(),    //
      check_command(),    //
      inspect_command(),  //
      refit_command(),    //
      export_command(),   //
      trtexec_command(),  //
      doctor_command(),   //
      passes_command(),   //
      ops_command(),      //
  };
}

std::string overview() {
  TableRows table;
  for (const Command& command : commands()) table.push_back({"  " + command.name, command.summary});
  return "Compiles trained models into tuned inference engines.\nUsage: kiln COMMAND [ARGUMENTS]\n\nCommands:\n" +
         format_table(table) +
         "\n`kiln COMMAND --help` describes each, and `kiln --version` names the release.\n\n"
         "Example:\n  kiln build model.onnx -o model.kiln --precision fp16\n";
}

Result dispatch(std::vector<std::string> words) {
  if (words[0] == "help" && words.size() > 1) words = {words[1], "--help"};
  if (words[0] == "--help" || words[0] == "-h" || words[0] == "help") return {overview()};
  if (words[0] == "--version") return {format("kiln {}\n", version()), {{"version", version()}}};
  std::vector<std::string> names;
  for (const Command& command : commands()) {
    if (command.name == words[0]) return execute(command, {words.begin() + 1, words.end()});
    names.push_back(command.name);
  }
  throw UsageError(format("there is no command '{}'.{}", printable(words[0]), suggestion(words[0], names)));
}

int run_program(const std::vector<std::string>& words) {
  if (words.empty()) {
    std::fputs(overview().c_str(), stderr);
    return kBadUsage;
  }
  const auto has_word = [&](const char* word) { return std::ranges::find(words, word) != words.end(); };
  const auto report = [](const std::string& message, int status) {
    std::fputs(format("kiln: error: {}\n", printable_lines(message)).c_str(), stderr);
    return status;
  };
  try {
    const JobFiles job;
    const Result result = dispatch(words);
    const bool as_json = has_word("--json") && !has_word("--help") && !has_word("-h");
    std::fputs((as_json ? to_text(result.json) + "\n" : result.text).c_str(), stdout);
    if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0) return report("cannot write the results", kFailed);
    return result.status;
  } catch (const UsageError& error) {
    return report(format("{}\nRun with --help for the usage.", error.what()), kBadUsage);
  } catch (const std::bad_alloc&) {
    return report("out of host memory", kFailed);
  } catch (const std::exception& error) {
    return report(error.what(), kFailed);
  }
}

}  // namespace

Result execute(const Command& command, const std::vector<std::string>& words) {
  if (command.run_words) return command.run_words(words);
  Usage usage{command.name, command.summary + ".", "Example:\n  " + command.example, command.options};
  usage.options.push_back({"--json", "", "Print the results as JSON"});
  for (const Option& option : setting_options(command.settings)) usage.options.push_back(option);
  if (command.settings == Settings::kLoadOrBuild) {
    usage.footer = "Given a model, it also takes every setting of `kiln build`.\n\n" + usage.footer;
  }
  const std::optional<Arguments> arguments = parse(usage, words);
  return arguments ? command.run(*arguments) : Result();
}

std::string to_text(const Json& json, int indent) {
  return json.dump(indent, ' ', true, Json::error_handler_t::replace);
}

}  // namespace kiln::cli

int main(int count, char** words) {
  std::signal(SIGXFSZ, SIG_IGN);  // A file past `ulimit -f` is then an error with a name, like a full disk.
  return kiln::cli::run_program({words + 1, words + count});
}
