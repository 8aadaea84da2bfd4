#include "repository/publish.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstring>

#include "data/zip.hpp"
#include "repository/config_edits.hpp"
#include "repository/triton.hpp"
#include "support/folders.hpp"
#include "support/format.hpp"

namespace kiln {
namespace {

/// A version being written, under a name that servers ignore. Only one exists for a model at a time.
class StagedVersion {
 public:
  explicit StagedVersion(const std::string& model_folder)
      : path_(model_folder + "/.staging"), lock_(open(model_folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC)) {
    if (lock_ < 0) fail("cannot open '{}': {}", model_folder, std::strerror(errno));
    // Some network file systems have no locks. The final rename still cannot replace a version there.
    while (flock(lock_, LOCK_EX) != 0 && errno == EINTR) continue;
    discard();  // what a killed export left
  }
  StagedVersion(const StagedVersion&) = delete;
  StagedVersion& operator=(const StagedVersion&) = delete;
  ~StagedVersion() {
    if (!committed_) discard();
    close(lock_);
  }

  const std::string& path() const { return path_; }
  void commit(const std::string& folder) {
    if (std::rename(path_.c_str(), folder.c_str()) != 0) fail("cannot write '{}': {}", folder, std::strerror(errno));
    committed_ = true;
  }

 private:
  void discard() const {
    if (unlink(path_.c_str()) == 0) return;  // a link is never followed
    for (const std::string& name : list_folder(path_)) unlink((path_ + "/" + name).c_str());
    rmdir(path_.c_str());
  }

  std::string path_;
  int lock_;
  bool committed_ = false;
};

std::vector<std::int64_t> served_versions(const Destination& destination) {
  std::vector<std::int64_t> versions;
  for (const std::string& name : list_folder(destination.export_path + "/" + destination.model_name)) {
    if (const auto version = version_number(name)) versions.push_back(*version);
  }
  return versions;
}

std::vector<std::int64_t> archived_versions(const Destination& destination) {
  const std::string& name = destination.model_name;
  std::vector<std::int64_t> versions;
  for (const std::string& file : list_folder(destination.export_path)) {
    if (!file.starts_with(name + "_") || !file.ends_with(".zip")) continue;
    const auto version = version_number(file.substr(name.size() + 1, file.size() - name.size() - 5));
    if (version) versions.push_back(*version);
  }
  return versions;
}

/// As the highest version's export wrote it, before any edit; empty if its archive is gone or damaged.
std::string last_exported_config(const Destination& destination) try {
  const std::vector<std::int64_t> versions = archived_versions(destination);
  if (versions.empty()) return {};
  const InputFile archive(
      format("{}/{}_{}.zip", destination.export_path, destination.model_name, std::ranges::max(versions)));
  for (const ZipMember& member : list_zip(archive)) {
    if (member.name != destination.model_name + "/config.pbtxt") continue;
    std::string text(member.size, '\0');
    member.read(text.data(), text.size());
    return text;
  }
  return {};
} catch (const ValueError&) {
  return {};
}

}  // namespace

std::int64_t check_destination(const Destination& destination) {
  const std::string& name = destination.model_name;
  if (destination.export_path.empty()) refuse("'export_path' is missing");
  if (name.empty() || name == "." || name == ".." || name.find_first_of("/\\") != std::string::npos ||
      printable(name) != name) {
    refuse("'model_name' must be the plain name of a folder, not '{}'", printable(name));
  }
  if (is_folder(destination.export_path)) {
    // Either may be a link, and both are written through.
    for (const std::string& part : {name, name + "/config.pbtxt"}) path_inside(destination.export_path, part);
  }
  for (const std::string& label : destination.input_formats) {
    if (!label.empty() && label != "channels_first" && label != "channels_last") {
      refuse("each of 'input_formats' is channels_first, channels_last or null, not '{}'", printable(label));
    }
  }
  // An archive keeps its number taken after the version's folder is retired.
  std::vector<std::int64_t> taken = served_versions(destination);
  std::ranges::copy(archived_versions(destination), std::back_inserter(taken));
  if (!destination.version) return taken.empty() ? 1 : *std::max_element(taken.begin(), taken.end()) + 1;
  const std::int64_t version = *destination.version;
  if (!version_number(std::to_string(version))) refuse("'version' cannot be {}", version);
  if (std::count(taken.begin(), taken.end(), version) > 0) {
    refuse("version {} of '{}' already exists in '{}', and a version is never overwritten", version, name,
           destination.export_path);
  }
  return version;
}

Published publish(const Engine& engine, const Destination& destination, const LogCallback& log) {
  check_destination(destination);
  const Reporter reporter{log, {}};
  const std::string config = triton_config(engine, destination, reporter);
  const std::string& name = destination.model_name;
  const std::string model_folder = destination.export_path + "/" + name;
  create_folders(model_folder);

  StagedVersion staged(model_folder);
  const std::int64_t version = check_destination(destination);  // again, now that no one else can take it
  const Published published{version, format("{}/{}", model_folder, version),
                            format("{}_{}.zip", model_folder, version)};
  create_folders(staged.path());
  engine.save(staged.path() + "/model.kiln");
  write_file(staged.path() + "/model.py", triton_model_script());
  if (const std::string names = triton_names(engine, destination); !names.empty()) {
    write_file(staged.path() + "/names.json", names);
  }
  ZipWriter archive(published.archive);
  archive.add(name + "/config.pbtxt", {config});
  for (const std::string& file : list_folder(staged.path())) {
    archive.add(format("{}/{}/{}", name, version, file), {Bytes::read(staged.path() + "/" + file).text()});
  }

  // Versions share one config, and the server loads the highest, so an older one must not replace it.
  const std::vector<std::int64_t> versions = served_versions(destination);
  const std::string config_path = model_folder + "/config.pbtxt";
  const bool newest =
      std::all_of(versions.begin(), versions.end(), [&](std::int64_t other) { return other < version; });
  std::optional<AtomicFile> new_config;
  const std::string present = is_file(config_path) ? InputFile(config_path).head(SIZE_MAX) : "";
  if (newest || present.empty()) {
    const std::string merged =
        with_context([&] { return printable(config_path); },
                     [&] { return merge_config_edits(present, last_exported_config(destination), config); });
    new_config.emplace(config_path).write(merged);
  } else if (present != config) {
    reporter.warn(format("'{}' still describes a later version; this version's is in its archive", config_path));
  }
  archive.commit();
  if (new_config) new_config->commit();
  staged.commit(published.folder);
  return published;
}

}  // namespace kiln
