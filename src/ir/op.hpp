#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "ir/ops.hpp"

namespace kiln {

enum class OpKind {
#define KILN_DECLARE_KIND(Name) k##Name,
  KILN_FOR_EACH_OP(KILN_DECLARE_KIND)
#undef KILN_DECLARE_KIND
};

#define KILN_DECLARE_KIND_OF(Name) \
  constexpr OpKind kind_of(const op::Name*) { return OpKind::k##Name; }
KILN_FOR_EACH_OP(KILN_DECLARE_KIND_OF)
#undef KILN_DECLARE_KIND_OF

/// Any one core op with its attributes. Immutable and cheap to copy.
class Op {
 public:
#define KILN_DECLARE_CONSTRUCTOR(Name) Op(op::Name attributes);  // NOLINT(google-explicit-constructor)
  KILN_FOR_EACH_OP(KILN_DECLARE_CONSTRUCTOR)
#undef KILN_DECLARE_CONSTRUCTOR
  Op(const Op& other);
  Op& operator=(const Op& other);
  ~Op();

  OpKind kind() const { return kind_; }
  /// "Conv"
  std::string_view name() const;
  template <class T>
  bool is() const {
    return kind_ == kind_of(static_cast<const T*>(nullptr));
  }
  /// Null if this is another op.
  template <class T>
  const T* as() const {
    return is<T>() ? static_cast<const T*>(attributes_.get()) : nullptr;
  }
  /// Calls `visitor` with the attributes, in their own type.
  template <class Visitor>
  decltype(auto) visit(Visitor&& visitor) const {
    switch (kind_) {
#define KILN_VISIT_CASE(Name) \
  case OpKind::k##Name:       \
    return visitor(*static_cast<const op::Name*>(attributes_.get()));
      KILN_FOR_EACH_OP(KILN_VISIT_CASE)
#undef KILN_VISIT_CASE
    }
    __builtin_unreachable();
  }

  /// Literals compare by value; weights and subgraphs by identity.
  bool operator==(const Op& other) const;
  std::size_t hash() const;

 private:
  OpKind kind_;
  std::shared_ptr<const void> attributes_;
};

/// "Transpose{perm=[0, 2, 1]}"
std::string to_string(const Op& op);

bool is_elementwise(const Op& op);
/// An element-wise op as a Program over operands of these types.
Program to_program(const Op& op, std::span<const DType> operands);

/// Whether this is a Conv, ConvTranspose or MatMul.
bool is_product(const Op& op);
/// A product's epilogue, which may be empty; null for any other op.
const Program* epilogue_of(const Op& op);
Op with_epilogue(const Op& product, Program epilogue);
/// float32 for narrower floats and int32 for 8-bit integers, else `operand` itself.
DType accumulator_type(DType operand);

/// `resize` with the scales of one run in its `scales`.
op::Resize with_known_scales(op::Resize resize, const Bindings& symbols);

/// Whether the runtime itself holds the op's result: an Input, a Constant or a RandomState.
bool is_leaf(const Op& op);
bool is_composite(const Op& op);
/// Whether the op's data decides a size, so that the runtime must see its operands before it can go on.
bool decides_sizes(const Op& op);
/// Every size among the attributes, those inside subgraphs included.
Shape dims_in(const Op& op);
std::vector<std::shared_ptr<const Graph>> subgraphs_of(const Op& op);
Op with_subgraphs(const Op& op, std::span<const std::shared_ptr<const Graph>> subgraphs);

/// How a weight came from the source's Params, so that a refit can replay it.
struct Recipe {
  /// A Param's name; empty for a step or a literal.
  std::string param;
  TensorType type;
  /// A step: result `result` of `op` on `operands`.
  std::optional<Op> op;
  int result = 0;
  std::vector<std::shared_ptr<const Recipe>> operands;
  /// A literal's elements; a Param's too if it is small, so that its partners can be refitted without it.
  std::optional<Tensor> data;
};

}  // namespace kiln
