#include "config/spellings.hpp"

#include <algorithm>
#include <utility>

#include "support/files.hpp"
#include "support/format.hpp"

namespace kiln {
namespace {

/// Ours first.
const std::vector<std::vector<std::string_view>> kSynonyms = {
    {"strict_types", "enable_strict_types"},
    {"calibrator", "int8_calibrator"},
    {"calibration", "calibration_dataset"},
    {"signature", "signature_keys"},
};
constexpr std::string_view kPrecisionKeys[] = {"precision", "data_type", "precision_mode"};
constexpr std::pair<std::string_view, Precision> kPrecisionFlags[] = {{"enable_int8", Precision::kInt8},
                                                                      {"enable_fp16", Precision::kFp16}};

std::vector<std::string> adlik_keys(std::vector<std::string> keys) {
  keys.insert(keys.end(),
              {"max_batch_size", "data_type", "precision_mode", "enable_fp16", "enable_int8", "optimize_offline"});
  for (const auto& spellings : kSynonyms) keys.emplace_back(spellings[1]);
  return keys;
}

std::vector<std::string> known_keys(const std::vector<std::string>& more_keys) {
  std::vector<std::string> keys = adlik_keys(more_keys);
  for (const Setting& setting : Config::settings()) keys.emplace_back(setting.name);
  return keys;
}

Precision precision_named(const Entry& entry) {
  std::string name = lowercase(entry.text);
  if (name == "float") name = "fp32";
  if (name == "bfloat16") name = "bf16";
  if (name.starts_with("float")) name.replace(0, 5, "fp");
  return with_context([&] { return format("'{}'", entry.spelled); }, [&] { return parse_precision(name); });
}

[[noreturn]] void refuse_contradiction(const Entry& first, const Entry& second) {
  refuse("{}={} contradicts {}={}", first.spelled, printable(first.text), second.spelled, printable(second.text));
}

std::optional<Precision> take_precision(Entries& entries) {
  std::optional<Precision> precision;
  Entry decided_by;
  for (const std::string_view key : kPrecisionKeys) {
    const auto entry = take_entry(entries, {key});
    if (!entry) continue;
    if (precision && precision != precision_named(*entry)) refuse_contradiction(*entry, decided_by);
    precision = precision_named(*entry);
    decided_by = *entry;
  }
  for (const auto& [key, enabled] : kPrecisionFlags) {
    const auto entry = take_entry(entries, {key});
    if (!entry) continue;
    const bool on = entry->as_flag();
    // An INT8 or FP8 engine runs its other layers in FP16 where that is safe.
    if ((precision == Precision::kInt8 || precision == Precision::kFp8) && enabled == Precision::kFp16) continue;
    if (precision && on != (precision == enabled)) refuse_contradiction(*entry, decided_by);
    if (on) {
      precision = enabled;
      decided_by = *entry;
    }
  }
  return precision;
}

void apply_entry(Config& config, const Setting& setting, const Entry& entry) {
  const auto work = [&] {
    if (!entry.is_json) return config.set(setting.name, entry.text);
    config.update_from_json(format("{{\"{}\": {}}}", setting.name, entry.text));
  };
  if (entry.spelled == setting.name) return work();
  with_context([&] { return entry.spelled; }, work);
}

/// Adlik's `signature_keys` may be a list.
void unwrap_signature_keys(Entries& entries) {
  const auto keys = entries.find("signature_keys");
  if (keys == entries.end() || !keys->second.text.starts_with('[')) return;
  const std::vector<std::string> names = keys->second.as_words();
  if (names.size() > 1) refuse("'{}' names several signatures, but an engine has one", keys->second.spelled);
  keys->second = {keys->second.spelled, names.empty() ? "" : names[0]};
}

/// Drops the bare entries that a KILN_ one overrides, under whichever spelling.
void drop_overridden(Entries& bare, const Entries& ours) {
  const auto has = [&](std::string_view key) { return ours.contains(key); };
  const auto drop_group = [&](const auto& keys) {
    if (std::none_of(std::begin(keys), std::end(keys), has)) return;
    for (const std::string_view key : keys) bare.erase(std::string(key));
  };
  for (const auto& spellings : kSynonyms) drop_group(spellings);
  drop_group(kModelKeys);
  Entries copy = ours;
  if (!take_precision(copy)) return;
  for (const std::string_view key : kPrecisionKeys) bare.erase(std::string(key));
  for (const auto& flag : kPrecisionFlags) bare.erase(std::string(flag.first));
}

}  // namespace

std::vector<std::string> request_keys() {
  return {"model_name",        "input_model",       "export_path",       "version",       "serving_type",
          "input_names",       "output_names",      "input_shapes",      "input_formats", "input_signatures",
          "output_signatures", "input_layer_names", "output_layer_names"};
}

Entries json_entries(std::string_view json, const std::vector<std::string>& more_keys) {
  Entries entries = read_json_entries(json);
  const std::vector<std::string> known = known_keys(more_keys), of_requests = request_keys();
  for (const auto& [key, entry] : entries) {
    if (std::find(known.begin(), known.end(), key) != known.end()) continue;
    if (std::find(of_requests.begin(), of_requests.end(), key) != of_requests.end()) {
      refuse("'{}' is not a setting, but part of a build request: read this with BuildRequest", key);
    }
    refuse("there is no setting '{}'.{}", entry.spelled, suggestion(key, known));
  }
  return entries;
}

Entries environment_entries(const Variables& variables, const std::vector<std::string>& more_keys) {
  Entries ours = read_variables(variables, "kiln_", known_keys(more_keys));
  Entries bare = read_variables(variables, "", adlik_keys(more_keys));
  drop_overridden(bare, ours);
  ours.merge(bare);
  return ours;
}

std::optional<Entry> take_entry(Entries& entries, const std::vector<std::string_view>& keys) {
  std::optional<Entry> taken;
  for (const std::string_view key : keys) {
    const auto found = entries.extract(std::string(key));
    if (found.empty() || found.mapped().text.empty()) continue;
    const Entry& entry = found.mapped();
    const auto same = [&] {
      return keys[0] == "strict_types" ? taken->as_flag() == entry.as_flag() : taken->text == entry.text;
    };
    if (taken && !same()) refuse_contradiction(entry, *taken);
    taken = entry;
  }
  return taken;
}

Config config_of(Entries entries) {
  Config config;
  config.precision = take_precision(entries);
  // Either value is met: every engine is built before it is served.
  if (const auto offline = take_entry(entries, {"optimize_offline"})) offline->as_flag();
  unwrap_signature_keys(entries);
  for (const auto& spellings : kSynonyms) {
    if (auto entry = take_entry(entries, spellings)) entries[std::string(spellings[0])] = *std::move(entry);
  }
  for (const Setting& setting : Config::settings()) {
    const auto found = entries.find(setting.name);
    // In JSON an empty string is a value: a `timing_cache` of no name keeps nothing.
    if (found == entries.end() || (found->second.is_json && found->second.text.empty())) continue;
    apply_entry(config, setting, found->second);
  }
  return config;
}

Config Config::from_json(std::string_view json) { return config_of(json_entries(json, {})); }

Config Config::from_json_file(const std::string& path) {
  const Bytes file = Bytes::read(path);
  return with_context([&] { return format("'{}'", path); }, [&] { return from_json(file.text()); });
}

Config Config::from_env() { return from_env(process_variables()); }

Config Config::from_env(const std::map<std::string, std::string>& variables) {
  return config_of(environment_entries(variables, {}));
}

}  // namespace kiln
