// What the warps of attention_pipeline.cuh share: the order of their work, and rings of operands.
#pragma once

#include "device/mapped_kernel.cuh"
#include "device/warpgroup.cuh"
#include "ops/attention/key_spans.cuh"
#include "ops/gemm/sm90/ring.cuh"

/// One tile of queries, of one head.
template <class C>
struct QueryTile {
  static constexpr int kQueries = C::kQueryWarps * 16, kKeys = C::kWarpKeys;

  int batch, head, first;
  bool exists;

  /// The tile of a block's `round`. Under a mask later queries tend to see more keys, so the tiles of a section of
  /// heads, whose keys fit in the L2 cache, go by their length. Sections and rounds alternate in direction, which
  /// evens out the blocks' work.
  DEV QueryTile(const C& p, u32 round) {
    const u32 index = round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
    const u32 tiles = divide_up(p.queries(), kQueries), all_heads = p.all_heads();
    exists = index < all_heads * tiles;
    if (!exists) return;
    const u32 section = index / (p.section_heads() * tiles), within = index % (p.section_heads() * tiles);
    const u32 before = section * p.section_heads(), heads = min(u32(p.section_heads()), all_heads - before);
    const u32 tile = within / heads, own = before + within % heads;
    batch = own / p.heads(), head = own % p.heads();
    first = (section % 2 ? tile : tiles - 1 - tile) * kQueries;
  }

  /// The part of `span` that the queries up to `last` may see.
  static DEV KeySpan visible(const C& p, KeySpan span, int last) {
    return {max(span.first, 0), C::kCausal ? min(span.end, last + p.capacity() - p.queries() + 1) : span.end};
  }
  static DEV int key_tiles(KeySpan span) { return span.first < span.end ? divide_up(span.end - span.first, kKeys) : 0; }
  /// The keys to go through, for the span around its queries'. Skipped rows may follow packed ones, and hold anything,
  /// so their tiles end with the span.
  DEV KeySpan keys(const C& p, KeySpan span) const {
    if (C::kPacked && !span.is_plain()) span.first = ~span.first;
    span = visible(p, span, min(first + kQueries, p.queries()) - 1);
    return {C::kPacked ? span.end - key_tiles(span) * kKeys : span.first, span.end};
  }
};

/// A ring of tiles, each of which is panels of kRows rows, as in mma.cuh. Whole warps call its members.
template <int kStages, int kRows, int kLength, int kPanels = divide_up(kLength, 64)>
struct TileRing : Ring<kPanels * kRows * kPitch> {
  static constexpr int kTileBytes = kPanels * kRows * kPitch, kBytes = kStages * kTileBytes,
                       kBarrierBytes = 16 * kStages;

  DEV TileRing(u32 first, u32 barriers) : Ring<kTileBytes>{first, barriers, kStages} {}

  DEV TileRing next() const {
    TileRing ring = *this;
    ring.advance();
    return ring;
  }

  DEV void wait_until_empty() const { barrier_wait(this->empty(), this->parity ^ 1); }
  DEV void fill(const TensorMap& map, int batch, int row, int head) {
    wait_until_empty();
    if (elect()) {
      barrier_expect(this->full(), kTileBytes);
      UNROLL
      for (int i = 0; i < kPanels; ++i) {
        load_batch_tile(this->address() + i * kRows * kPitch, map, i * 64, head, row, batch, this->full());
      }
    }
    __syncwarp();
    this->advance();
  }

  DEV void release() {
    release_slot(this->empty());
    this->advance();
  }

  /// Of the tile from `row` on, for a product.
  DEV u64 descriptor(int row = 0) const {
    return ((this->address() + row * kPitch) & 0x3ffff) >> 4 | u64(kRows * kPitch >> 4) << 16 |
           u64(8 * kPitch >> 4) << 32 | 1ull << 62;
  }
  /// What leads from there to 16 elements of each row.
  static DEV constexpr int column_step(int column) { return (column / 64 * kRows * kPitch + column % 64 * 2) >> 4; }
};

/// As attention_variants.cpp counts its bytes.
template <class C>
struct PipelineMemory {
  using Tile = QueryTile<C>;

  TileRing<C::kQueryStages, Tile::kQueries, C::kDepth> queries;
  TileRing<C::kKeyStages, Tile::kKeys, C::kDepth> keys;
  TileRing<C::kKeyStages, Tile::kKeys, C::kValues> values;

  DEV explicit PipelineMemory(u32 start = shared_address(shared_memory))
      : queries(start, start + tile_bytes() + sizeof(KeySpan) * C::kQueryStages),
        keys(start + queries.kBytes, queries.barriers + queries.kBarrierBytes),
        values(keys.first + keys.kBytes, keys.barriers + keys.kBarrierBytes) {}

  static DEV constexpr int tile_bytes() {
    return decltype(queries)::kBytes + decltype(keys)::kBytes + decltype(values)::kBytes;
  }
  /// The keys of the tile of queries that is next in its ring.
  DEV KeySpan& span() const { return reinterpret_cast<KeySpan*>(shared_memory + tile_bytes())[queries.slot]; }
};
