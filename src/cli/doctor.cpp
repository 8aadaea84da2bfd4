#include "cli/command.hpp"
#include "kiln/info.hpp"
#include "support/format.hpp"
#include "support/table.hpp"

namespace kiln::cli {
namespace {

Result examine_machine(const Arguments&) {
  TableRows table;
  Json findings = Json::array();
  for (const Finding& finding : doctor()) {
    table.push_back({finding.ok ? "ok" : "missing", finding.topic, finding.detail});
    findings.push_back({{"topic", finding.topic}, {"ok", finding.ok}, {"detail", finding.detail}});
  }
  return {format("kiln {}\n{}", version(), format_table(table)), {{"version", version()}, {"findings", findings}}};
}

}  // namespace

Command doctor_command() {
  return {
      "doctor",       "Say what this machine offers, and how to get what it lacks", "kiln doctor", Settings::kNone, {},
      examine_machine};
}

}  // namespace kiln::cli
