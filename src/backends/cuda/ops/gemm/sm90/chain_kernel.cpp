#include "backends/cuda/ops/gemm/sm90/chain_kernel.hpp"

#include <algorithm>
#include <optional>

#include "backends/cuda/ops/gemm/sm90/sources.hpp"
#include "backends/cuda/ops/gemm/sm90/terms.hpp"
#include "backends/cuda/tune/tunable.hpp"
#include "support/format.hpp"
#include "support/numeric.hpp"

namespace kiln::cuda::hopper {
namespace {

/// One GEMM of a chain, and where its operands are among the step's. Those in shared memory are nowhere.
struct Link {
  Chain::Role role;
  std::shared_ptr<const Layer> layer;
  std::vector<std::optional<std::size_t>> inputs = {};
  std::optional<std::size_t> output = {};

  void take_operands(const Arguments& step, Arguments& own) const {
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      if (inputs[i]) own.inputs[i] = step.inputs[*inputs[i]];
    }
    if (output) own.outputs[0] = step.outputs[*output];
    own.fault_word = step.fault_word;
    own.fault_tag = step.fault_tag;
    own.skipped_rows = step.skipped_rows;
  }
};

struct LinkedChain {
  Chain chain;  ///< It points into the links' layers.
  std::vector<Link> links;
  bool reverse = false;

  const DeviceProperties& device() const { return links[0].layer->device; }
  std::int64_t rows(const Arguments& shapes) const {
    return shapes.outputs[0].size() / links.back().layer->plan.channels();
  }
};

class ChainLaunch final : public Launch {
 public:
  ChainLaunch(std::shared_ptr<const LinkedChain> linked, const ChainTile& tile, Function function,
              const Arguments& shapes, const Bindings& symbols)
      : linked_(std::move(linked)), function_(std::move(function)) {
    if (shapes.outputs[0].size() == 0) return;
    for (const Link& link : linked_->links) {
      const Plan& plan = link.layer->plan;
      Arguments own = arguments_of({{}, plan.inputs, {plan.output}}, symbols, shapes.outputs[0].memory);
      link.take_operands(shapes, own);
      GemmBinding gemm(*link.layer, linked_->chain.tile(link.role, tile.warpgroups), linked_->reverse, own,
                       own.outputs[0], symbols);
      gemms_.emplace_back(std::move(own), gemm);
    }
    p_.input_slots = tile.input_slots;
    p_.weight_slots = tile.weight_slots;
    p_.box_slots = tile.box_slots;
    p_.keeps_weights = tile.keeps_weights;
    tiles_ = narrow_size(ceil_div(linked_->rows(shapes), tile.rows()));
    shape_ = {{static_cast<unsigned>(std::min(tiles_, linked_->device().sm_count)), 1, 1},
              {static_cast<unsigned>(128 * (tile.warpgroups + 1)), 1, 1},
              static_cast<unsigned>(tile.shared_bytes(linked_->chain))};
  }

  void run(const Arguments& arguments, Queue& queue) override {
    ProductParameters* const by_role[] = {&p_.head, &p_.body, &p_.tail};
    for (std::size_t i = 0; i < gemms_.size(); ++i) {
      const Link& link = linked_->links[i];
      auto& [own, gemm] = gemms_[i];
      link.take_operands(arguments, own);
      *by_role[link.role] = gemm.at(own, own.outputs[0].data);
    }
    // The body's scheduler serves all three, and a tile has every column.
    p_.body.tiles = tiles_;
    p_.body.tiles_across = 1;
    launch(queue, function_, shape_, p_);
  }

 private:
  ChainParameters p_{};
  std::shared_ptr<const LinkedChain> linked_;
  Function function_;
  std::vector<std::pair<Arguments, GemmBinding>> gemms_;
  LaunchShape shape_;
  int tiles_ = 0;
};

class ChainKernel final : public TunableKernel {
 public:
  ChainKernel(LinkedChain linked, std::size_t weight_bytes)
      : linked_(std::make_shared<const LinkedChain>(std::move(linked))), weight_bytes_(weight_bytes) {}

  std::string family() const override { return "wgmma_chain"; }
  std::size_t weight_bytes() const override { return weight_bytes_; }
  bool skips_rows() const override { return linked_->chain.body().token_rows > 0; }
  bool follows_buffer_to(const Operand& place) const override { return suits_bulk_copies(place) && as_matrix(place); }

  std::string signature() const override {
    std::string text = chain_source(linked_->chain, 1).text;
    for (const Link& link : linked_->links) text += signature_of(link.layer->plan);
    return text;
  }

  std::vector<Variant> candidates(const Arguments& shapes) const override {
    std::vector<Variant> variants;
    for (const ChainTile& tile : candidate_tiles(linked_->chain, linked_->rows(shapes), linked_->device())) {
      variants.push_back({to_string(tile), tile});
    }
    return variants;
  }

  double estimate(const Variant& variant, const Arguments& shapes) const override {
    return estimate_microseconds(variant.as<ChainTile>(), linked_->chain, linked_->rows(shapes), linked_->device());
  }

  std::vector<KernelSource> sources(const Variant& variant) const override {
    return {chain_source(linked_->chain, variant.as<ChainTile>().warpgroups)};
  }

  std::unique_ptr<Launch> bind_choice(const Choice& choice, const Arguments& shapes,
                                      const Bindings& symbols) const override {
    return std::make_unique<ChainLaunch>(linked_, choice.variant.as<ChainTile>(), choice.functions[0], shapes, symbols);
  }

 private:
  std::shared_ptr<const LinkedChain> linked_;
  std::size_t weight_bytes_;
};

std::size_t append_operand(std::vector<Operand>& operands, const Operand& operand) {
  operands.push_back(operand);
  return operands.size() - 1;
}

}  // namespace

Step chain_step(const ChainLayers& layers, bool stores_body, bool reverse, std::size_t weight_bytes) {
  LinkedChain linked{{{}, stores_body}, {}, reverse};
  Step step;
  for (const Chain::Role role : Chain::kRoles) {
    if (!layers[role]) continue;
    const Plan& plan = *(linked.chain.gemms[role] = &layers[role]->plan);
    Link& link = linked.links.emplace_back(Link{role, layers[role]});
    step.nodes.insert(step.nodes.end(), plan.nodes.begin(), plan.nodes.end());
    for (const Operand& input : plan.inputs) {
      const bool is_chained = linked.links.size() > 1 && link.inputs.empty();
      link.inputs.push_back(is_chained ? std::nullopt : std::optional(append_operand(step.inputs, input)));
    }
  }
  for (auto link = linked.links.rbegin(); link != linked.links.rend(); ++link) {
    const bool is_stored = link->role == Chain::kTail || (link->role == Chain::kBody && stores_body);
    if (is_stored) link->output = append_operand(step.outputs, link->layer->plan.output);
  }
  step.kernel = std::make_shared<ChainKernel>(std::move(linked), weight_bytes);
  return step;
}

}  // namespace kiln::cuda::hopper
