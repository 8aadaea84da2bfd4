#include <algorithm>

#include "cli/command.hpp"
#include "kiln/info.hpp"
#include "kiln/inspection.hpp"
#include "support/format.hpp"
#include "support/table.hpp"

namespace kiln::cli {
namespace {

Result list_ops(const Arguments& arguments) {
  const std::string wanted = lowercase(arguments.text("--format"));
  std::vector<std::string> formats;
  TableRows table;
  Json by_format = Json::object();
  for (const SupportedOp& op : supported_ops()) {
    const std::string name = lowercase(op.format);
    if (std::ranges::count(formats, name) == 0) formats.push_back(name);
    if (!wanted.empty() && name != wanted) continue;
    table.push_back({name, op.op});
    by_format[name].push_back(op.op);
  }
  if (by_format.empty()) throw UsageError(format("--format is one of {}", join(formats)));
  if (!wanted.empty()) return {format_table(table), by_format};

  TableRows devices{{"core op", "cpu", "cuda"}};
  for (const DeviceOp& op : device_ops()) {
    devices.push_back({op.op, op.cpu, op.cuda});
    by_format["devices"][op.op] = {{"cpu", op.cpu}, {"cuda", op.cuda}};
  }
  return {format("{}\nEach of those becomes core ops:\n{}", format_table(table), format_table(devices)), by_format};
}

}  // namespace

Command ops_command() {
  return {"ops",
          "List the ops that each model format may use, and what each device runs",
          "kiln ops --format onnx",
          Settings::kNone,
          {{"--format", "NAME", "Only this format's"}},
          list_ops};
}

}  // namespace kiln::cli
