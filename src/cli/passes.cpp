#include "cli/command.hpp"
#include "cli/table.hpp"
#include "kiln/info.hpp"

namespace kiln::cli {
namespace {

Result list_passes(const Arguments&) {
  Table table;
  Json rows = Json::array();
  for (const PassInfo& pass : passes()) {
    table.add({pass.name, pass.description});
    rows.push_back({{"name", pass.name}, {"description", pass.description}});
  }
  return {table.text(), {{"passes", rows}}};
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
