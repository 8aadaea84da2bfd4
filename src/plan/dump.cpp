#include "plan/dump.hpp"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "support/files.hpp"
#include "support/format.hpp"

namespace kiln {
namespace {

std::string region_text(const Region& region) {
  std::vector<Region::Member> members = region.members();
  std::ranges::sort(members, {}, [](const Region::Member& member) { return member.node->position; });
  std::string text = "region {\n";
  for (const Region::Member& member : members)
    text += format("  [{}] {}", name_of(member.pass), to_string(*member.node));
  return format("{}  {}}}\n", text, to_string(region.root()));
}

std::string operands_text(const std::vector<Operand>& operands) {
  std::vector<std::string> texts;
  for (const Operand& operand : operands) texts.push_back(to_string(operand));
  return join(texts);
}

std::string subgraphs_text(const PlanSegment& segment, const std::function<std::string(const Plan&)>& text_of) {
  std::string text;
  for (const auto& inner : segment.subplans) {
    text += format("subgraph of {} {{\n{}}}\n", segment.sizing->describe(), text_of(*inner));
  }
  return text;
}

/// The planned graph, with the regions and aliases that the passes up to `last` made. Those of subgraphs follow it.
std::string regions_text(const Plan& plan, DevicePass last) {
  std::unordered_map<const Node*, Region> by_root;
  std::unordered_set<const Node*> members;
  std::string after;
  for (const PlanSegment& segment : plan.segments) {
    for (Region region : segment.regions) {
      region.drop_if([&](const Region::Member& member) { return member.pass > last; });
      for (const Region::Member& member : region.members()) members.insert(member.node);
      by_root.emplace(&region.root(), std::move(region));
    }
    if (last == DevicePass::kConcatAliasing) {
      for (const Alias& alias : segment.aliases)
        after += format("alias %{} = {}\n", alias.value.id(), to_string(alias.place));
    }
    after += subgraphs_text(segment, [&](const Plan& inner) { return regions_text(inner, last); });
  }
  const auto node_text = [&](const Node& node) {
    const auto found = by_root.find(&node);
    if (found == by_root.end()) return members.contains(&node) ? "" : to_string(node);
    return found->second.members().empty() ? to_string(node) : region_text(found->second);
  };
  return to_string(*plan.graph, node_text) + after;
}

/// One line a step, in running order, each followed by the source of its kernel if `with_sources`.
std::string steps_text(const Plan& plan, bool with_sources) {
  std::string text;
  for (const PlanSegment& segment : plan.segments) {
    if (segment.sizing) text += to_string(*segment.sizing);
    text += subgraphs_text(segment, [&](const Plan& inner) { return steps_text(inner, with_sources); });
    for (const Step& step : segment.steps) {
      text += format("{} = {}({})\n", operands_text(step.outputs), step.kernel->name(), operands_text(step.inputs));
      if (with_sources) text += step.kernel->source();
    }
  }
  return text;
}

}  // namespace

void dump_plan(const Plan& plan, const Config& config, const std::string& folder) {
  create_folders(folder);
  int count = 0;
  const auto write = [&](std::string_view stage, const std::string& text) {
    write_file(format("{}/device-{:02}-{}.txt", folder, count++, stage), text);
  };
  for (const DevicePassInfo& info : device_passes()) {
    if (is_enabled(info.pass, config)) write(info.name, regions_text(plan, info.pass));
  }
  write("steps", steps_text(plan, false));
  write("kernels", steps_text(plan, true));
}

}  // namespace kiln
