#pragma once

namespace kiln {

/// How many forks lie between this process and the first to ask. State that records it can tell, without a system
/// call, that it now lives in a child, where its threads and its GPU are gone.
unsigned fork_depth();

}  // namespace kiln
