#pragma once

#include <string>
#include <string_view>

namespace kiln {

/// Brings what differs between two exports' config.pbtxt into `edited`, the user's version of the `earlier` one.
/// `earlier` is empty if it is not known. Refuses where both changed something that the new version relies on.
std::string merge_config_edits(std::string edited, std::string_view earlier, std::string_view later);

}  // namespace kiln
