// One suite of every core op, run on every device. `--gtest_filter='Ops/cpu.Conv*'` picks some.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "harness/harness.hpp"

namespace kiln::harness {

class OpCases {
 public:
  struct Case {
    std::string name;
    Define define;
  };

  void add(const std::string& name, Define define);
  /// One case for each type.
  void add(const std::string& name, std::initializer_list<DType> types, void (*define)(Model&, DType));
  const std::vector<Case>& all() const { return cases_; }

 private:
  std::vector<Case> cases_;
};

void add_elementwise_cases(OpCases& cases);
void add_movement_cases(OpCases& cases);
void add_reduction_cases(OpCases& cases);
void add_product_cases(OpCases& cases);
void add_image_cases(OpCases& cases);
void add_packed_cases(OpCases& cases);

/// Random packed weights, within about [-1, 1].
Value packed_weight(Model& m, const op::Unpack& unpack, std::int64_t rows, DType scales, std::optional<DType> zeros);

/// A batch size that is odd, then one, then empty.
inline Dim odd_batch(Model& m) { return m.dynamic("n", {3, 1, 0}); }

}  // namespace kiln::harness
