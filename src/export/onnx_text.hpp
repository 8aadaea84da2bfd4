// Encodes ONNX graphs. Tensors go by name.
#pragma once

#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "ir/graph.hpp"

namespace kiln::onnx {

/// An encoded AttributeProto.
struct Option {
  Option(const char* name, std::int64_t value);
  Option(const char* name, const Ints& values);
  Option(const char* name, const char* value);
  static Option real(const char* name, double value);
  static Option graph(const char* name, const std::string& encoded);

  std::string encoded;

 private:
  Option() = default;
};

using Tensors = std::vector<std::string>;

struct NamedType {
  std::string name;
  TensorType type;
  bool has_fixed_rank = true;
};

class GraphText {
 public:
  /// For a subgraph, which can use the sizes of this graph.
  GraphText nested() const;

  /// `hint`, with a number after it if it is taken.
  std::string unique(const std::string& hint);
  /// What the next nodes and their results are named after.
  void set_label(std::string label) { label_ = std::move(label); }

  void add(const char* op, Tensors inputs, Tensors outputs, const std::vector<Option>& options = {});
  std::string node(const char* op, Tensors inputs, const std::vector<Option>& options = {});
  std::string constant(const Tensor& data, const std::string& hint = "constant");
  std::string number(DType dtype, double value);
  std::string list(const Ints& values);
  std::string cast(const std::string& x, DType from, DType to);
  /// An int8 or FP8 Q node and its DQ node, as suits a tensor that is `stored` so, unless `x` is the result of such a
  /// pair already.
  std::string quantize_pair(const std::string& x, double step, DType stored);
  bool is_transposed(const std::string& x, const Ints& perm) const;
  /// Undoes an opposite Transpose rather than adding one.
  std::string transpose(const std::string& x, const Ints& perm);

  /// Notes that the symbols in `shape` can be read off `tensor`.
  void learn_sizes(const std::string& tensor, const Shape& shape);
  void define_size(const Dim& symbol, const std::string& vector_of_one);
  /// An int64 vector that computes these sizes.
  std::string sizes(const Shape& shape);

  /// The GraphProto, without whatever the outputs do not need.
  std::string finish(const std::vector<NamedType>& inputs, const std::vector<NamedType>& outputs);

 private:
  using Constants = std::vector<std::pair<std::string, Tensor>>;
  struct Entry {
    Tensors inputs, outputs;
    std::string encoded;
  };
  /// What a graph shares with its subgraphs.
  struct Shared {
    std::map<std::string, int> taken;
    std::set<std::string> used;
    Constants inner_weights;  ///< Each once, for the outermost graph to hold: the branches of an If may share theirs.
  };

  std::string size(const Dim& dim);

  std::shared_ptr<Shared> shared_ = std::make_shared<Shared>();
  std::string label_;
  std::vector<Entry> nodes_;
  bool is_nested_ = false;
  Constants constants_;
  std::map<std::string, std::pair<std::string, Ints>> transposes_;
  std::map<std::string, std::pair<double, DType>> dequantized_;  ///< With their steps and types.
  std::map<std::string, std::string> sizes_;                     ///< By their text.
};

std::string encode_model(const std::string& graph, int opset, const std::map<std::string, std::string>& metadata);

}  // namespace kiln::onnx
