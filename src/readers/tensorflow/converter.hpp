#pragma once

#include <map>
#include <vector>

#include "readers/tensorflow/call.hpp"
#include "readers/tensorflow/model.hpp"

namespace kiln::tensorflow {

/// Builds the nodes of a flat graph, each when its value is first needed.
class Converter {
 public:
  Converter(Model& model, FlatGraph& graph, Builder& builder) : model_(&model), graph_(&graph), builder_(&builder) {}

  Model& model() const { return *model_; }
  FlatGraph& graph() const { return *graph_; }
  /// Gives a cut edge its value.
  void feed(Edge edge, Value value) { fed_[edge] = value; }
  Value value(Edge edge);
  /// A node whose inputs are already built.
  Call call(int id);

  /// Builds a library function into `builder`. `prefix` starts the names of its nodes.
  std::vector<Value> call_function(std::string_view name, const std::string& prefix, Builder& builder,
                                   const std::vector<Value>& arguments);
  /// Builds the part of `graph` that leads from `arguments`, which have these values, to `results`.
  std::vector<Value> call_part(FlatGraph& graph, const std::vector<Edge>& arguments, const std::vector<Edge>& results,
                               Builder& builder, const std::vector<Value>& values);
  /// Builds one branch of an If, whose captured edges have these values.
  std::vector<Value> call_branch(const Merges& merges, bool taken, Builder& builder, const std::vector<Value>& values);
  bool is_fed(Edge edge) const { return graph_->is_cut(edge) || fed_.contains(edge); }
  bool is_built(int id) const { return id < std::ssize(values_) && !values_[id].empty(); }

 private:
  Converter nested(FlatGraph& graph, Builder& builder) const;
  Value built(Edge edge);
  void convert(int id);

  Model* model_;
  FlatGraph* graph_;
  Builder* builder_;
  std::map<Edge, Value> fed_;
  std::vector<std::vector<Value>> values_;
  std::vector<char> seen_;
  int depth_ = 0;
};

}  // namespace kiln::tensorflow
