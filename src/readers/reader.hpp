// What every model reader is given.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "ir/builder.hpp"
#include "kiln/config.hpp"
#include "support/files.hpp"
#include "support/reporter.hpp"

namespace kiln {

struct CustomNode;

/// A model as the user named it.
struct ModelSource {
  std::string path;  ///< A file, folder or prefix; empty for a model in memory.
  Bytes bytes;       ///< The contents, if it is a file or in memory.
};

/// An input as the model declares it.
struct DeclaredInput {
  struct Axis {
    std::int64_t size = -1;  ///< -1: dynamic.
    std::string name = {};   ///< Dynamic axes of one name are equal, if any node needs them to be.
  };

  std::string name;
  DType dtype = DType::kFloat32;
  std::optional<std::vector<Axis>> shape;  ///< Empty if even the rank is unknown.
  std::string format = {};                 ///< "nchw" or "nhwc" if the model or its framework's habit says which.
};

struct ReadContext {
  Builder& builder;
  const Config& config;
  const Reporter& reporter;
  /// Makes the graph's inputs, applying the user's shapes, ranges, types and pinned constants, and returns the values
  /// as the model expects them. A reader calls it once, with every input in the model's order: the model's own that it
  /// still needs, and then the inner tensors that `config.inputs` or `config.constants` name, where it cuts the graph.
  std::function<std::vector<Value>(const std::vector<DeclaredInput>&)> declare_inputs;
  /// Whether a cache may be appended to, where the source framework lays it out otherwise.
  bool appends_to_caches = true;
  /// Set by a reader whose inputs have no order of their own, so that several cannot be fed by position.
  bool inputs_by_name_only = false;
  /// Set by a reader whose parameter files hold no names: those of their arrays, in order. The engine keeps them.
  std::vector<std::string> stored_weights = {};
  /// Set by a reader whose format has key-value pairs of the model's own. The engine keeps them.
  std::map<std::string, std::string> metadata = {};
  /// For each output whose rank only the run decides: 1 for each of its axes, of size 1, that a run leaves out, else 0.
  std::map<std::string, Shape> absent_axes = {};
  /// Whether a custom op, or the fallback, takes an op that the reader does not know: "type" or "domain::type".
  std::function<bool(const std::string& op)> is_custom = {};
  /// Adds such a node to the graph or to a subgraph, and returns its results.
  std::function<std::vector<Value>(Builder& into, const CustomNode& node, const std::vector<Value>& operands)>
      add_custom = {};
};

/// One source format. `read` builds the whole graph, outputs included, and honours `config.outputs`.
struct Reader {
  const char* format;
  /// Judges by content, cheaply. It should claim a damaged file of its format too, so that `read` can say what is
  /// wrong.
  bool (*recognises)(const ModelSource& source);
  void (*read)(const ModelSource& source, ReadContext& context);
  std::vector<std::string> (*supported_ops)();
  /// The arrays of a bare parameter file of this format, under their names in the model; nothing for any other file.
  std::optional<std::map<std::string, Tensor>> (*read_weights)(
      const ModelSource& source, const std::vector<std::string>& stored_weights) = nullptr;
};

/// Collects the ops that a reader does not know, so that one message lists them all.
class UnsupportedOps {
 public:
  void add(const std::string& op, const std::string& node);
  /// Refuses the model, with each op's count and one node's name, unless nothing was added.
  void refuse_if_any(const std::string& format, const std::string& remedy = {}) const;

 private:
  struct Entry {
    std::string op, first_node;
    int count;
  };
  std::vector<Entry> entries_;
};

std::vector<Reader> all_readers();
/// Opens a file, folder or prefix. Refuses a path under which there is nothing.
ModelSource open_model(const std::string& path);
/// Refuses a model that no reader recognises, saying what it is where that can be told.
Reader find_reader(const ModelSource& source);

}  // namespace kiln
