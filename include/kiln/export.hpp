#pragma once

#include <string>

#include "kiln/engine.hpp"

namespace kiln {

/// Writes an engine's graph as a strongly typed ONNX model: its precision decisions become casts and Q/DQ nodes.
/// Replaces `path` atomically.
void export_onnx(const Engine& engine, const std::string& path);

}  // namespace kiln
