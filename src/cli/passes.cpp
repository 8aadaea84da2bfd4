#include "cli/command.hpp"
#include "kiln/info.hpp"
#include "support/table.hpp"

namespace kiln::cli {
namespace {

Result list_passes(const Arguments&) {
  TableRows table;
  Json rows = Json::array();
  for (const PassInfo& pass : passes()) {
    table.push_back({pass.name, pass.description});
    rows.push_back({{"name", pass.name}, {"description", pass.description}});
  }
  return {format_table(table), {{"passes", rows}}};
}

}  // namespace

Command passes_command() {
  return {"passes",
          "List the optimiser's passes, by the names that --disable-passes takes",
          "kiln passes",
          Settings::kNone,
          {},
          list_passes};
}

}  // namespace kiln::cli
