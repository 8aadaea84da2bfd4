#include "backends/op_suite.hpp"

#include <set>

#include "support/format.hpp"

namespace kiln::harness {

void OpCases::add(const std::string& name, Define define) { cases_.push_back({name, std::move(define)}); }

void OpCases::add(const std::string& name, std::initializer_list<DType> types, void (*define)(Model&, DType)) {
  for (const DType type : types) add(format("{}_{}", name, to_string(type)), [=](Model& m) { define(m, type); });
}

namespace {

OpCases all_op_cases() {
  OpCases cases;
  add_elementwise_cases(cases);
  add_movement_cases(cases);
  add_reduction_cases(cases);
  add_product_cases(cases);
  add_image_cases(cases);
  add_packed_cases(cases);
  return cases;
}

class OpTest : public ::testing::Test {
 public:
  OpTest(std::string device, Define define) : device_(std::move(device)), define_(std::move(define)) {}

  void TestBody() override {
    SKIP_WITHOUT(device_);
    check(device_, define_);
  }

 private:
  std::string device_;
  Define define_;
};

const bool kOpTestsRegistered = [] {
  const OpCases cases = all_op_cases();
  for (const char* device : {"reference", "cpu", "cuda"}) {
    for (const OpCases::Case& each : cases.all()) {
      ::testing::RegisterTest(format("Ops/{}", device).c_str(), each.name.c_str(), nullptr, nullptr, __FILE__, __LINE__,
                              [device, define = each.define]() -> OpTest* { return new OpTest(device, define); });
    }
  }
  return true;
}();

TEST(OpSuite, CoversEveryOpThatABackEndRuns) {
  // Random numbers differ from run to run, so random_test.cpp has them. No engine's graph holds a Pack, an Append or a
  // Sample, which the tests of packed weights and of state reach.
  std::set<std::string> seen = {"If", "Loop", "Opaque", "RandomState", "Random", "Pack", "Append", "Sample"};
  const OpCases cases = all_op_cases();
  for (const OpCases::Case& each : cases.all()) {
    Model model;
    each.define(model);
    const Graph graph = std::move(model).finish();
    for (const Node* node : graph.nodes()) seen.emplace(node->op.name());
  }
#define KILN_OP_NAME(Name) #Name,
  for (const char* name : {KILN_FOR_EACH_OP(KILN_OP_NAME)}) EXPECT_TRUE(seen.contains(name)) << name;
#undef KILN_OP_NAME
}

}  // namespace
}  // namespace kiln::harness
