// Runs a model in FP32 and watches its tensors.
#pragma once

#include <unordered_map>
#include <vector>

#include "precision/headroom.hpp"
#include "precision/precision.hpp"
#include "precision/statistics.hpp"

namespace kiln {

class Observer {
 public:
  /// Watches `wanted`, and every other float tensor of the unfused `graph` that fusion leaves in memory.
  Observer(const Graph& graph, const std::vector<Value>& wanted, const PassContext& context, const PrecisionHost& host);

  /// Without `calibrate`, only the peaks take note.
  void observe(const Feed& feed, bool calibrate);

  struct Record {
    Value value;
    Statistics statistics = {};
    Headroom headroom = {};
    double peak = 0;
  };
  const std::vector<Record>& records() const { return records_; }

 private:
  std::vector<Record> records_;
  bool has_batch_axis_;
  Runner run_;
};

/// Gives a name to each value that has none, so that what is learnt about it can follow it through fusion.
Graph with_every_value_named(const Graph& graph, Evaluator evaluator);
bool is_made_up_name(const std::string& name);

}  // namespace kiln
