// What trtexec's flags ask about an engine beside its speed.
#pragma once

#include "cli/command.hpp"
#include "cli/feeds.hpp"

namespace kiln::cli {

/// Refuses --inputIOFormats and --outputIOFormats that ask for other types or layouts than the engine has.
void check_io_formats(const Engine& engine, const Arguments& flags);
/// Adds what --dumpRefit, --timeRefit and --timeDeserialize print.
void add_engine_reports(const Engine& engine, const Arguments& flags, Result& result);
/// --dumpRawBindingsToFile, which writes into the working folder.
void write_raw_bindings(const Feeds& inputs, const Outputs& outputs);

}  // namespace kiln::cli
