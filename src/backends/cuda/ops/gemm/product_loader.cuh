// Brings slabs of a product's operands into shared memory.
#pragma once

#include "ops/gemm/product_tile.cuh"

/// Fills 16 bytes of shared memory in pieces of kWidth elements. `locate(e, offset)` says where element e is, or that
/// it is `kAbsent` instead.
template <int kWidth, int kAbsent, class T, class Locate>
DEV void copy_chunk(char* to, const T* data, Locate locate) {
  constexpr int kBytes = kWidth * sizeof(T);
  constexpr int kChunk = 16 / sizeof(T);
  Vec<T, kChunk> gathered;
  UNROLL
  for (int e = 0; e < kChunk; e += kWidth) {
    int offset;
    const bool present = locate(e, offset);
    if constexpr (kBytes < 4) {
      UNROLL
      for (int j = 0; j < kWidth; ++j) gathered.at[e + j] = present ? data[offset + j] : convert<T>(kAbsent);
    } else if (kAbsent == 0 || present) {
      copy_async<kBytes>(to + e * sizeof(T), data + offset, present);
    } else {
      fill<kWidth>(gathered.at, convert<T>(kAbsent));
      store_raw(reinterpret_cast<T*>(to) + e, reinterpret_cast<const Vec<T, kWidth>&>(gathered));
    }
  }
  if constexpr (kBytes < 4) store_raw(reinterpret_cast<T*>(to), gathered);
}

/// A thread copies one chunk of every so many rows. Rows beyond the matrices are not read.
template <class C>
struct TileLoader {
  using Tile = ProductTile<C>;
  using B = typename C::B;
  static constexpr int kRowStep = Tile::kThreads / 8, kRowsA = C::kTileM / kRowStep, kRowsB = C::kTileN / kRowStep;
  static_assert(kRowStep % 8 == 0);
  const C& p;
  const Geometry<C>& geometry;
  const int m, n, row = threadIdx.x / 8, chunk = threadIdx.x % 8;
  typename Geometry<C>::Row rows[kRowsA];

  DEV TileLoader(const C& params, const Geometry<C>& shape, int first_m, int first_n)
      : p(params), geometry(shape), m(first_m), n(first_n) {
    UNROLL
    for (int j = 0; j < kRowsA; ++j) rows[j] = geometry.a_row(m + row + j * kRowStep);
  }

  DEV void load_a(int slab, char* stage) const {
    char* to = stage + tile_offset<C::kTileM>(row, chunk);
    UNROLL
    for (int j = 0; j < kRowsA; ++j) {
      copy_chunk<C::kAWidth, C::kPadValue>(to + j * kRowStep * kPitch, p.a(), [&](int e, int& offset) INLINED {
        const auto tap = geometry.tap(slab * Tile::kSlab + chunk * Tile::kChunk + e);
        offset = rows[j].offset + tap.a;
        return geometry.inside(rows[j], tap) & (j * kRowStep < p.m() - m - row);
      });
    }
  }

  // Reading from a clamped place, rather than in a branch, lets all the loads start together.
  DEV void decode_b(int slab, char* stage) const {
    Wide<B> values[kRowsB][Tile::kChunk];
    UNROLL
    for (int j = 0; j < kRowsB; ++j) {
      UNROLL
      for (int e = 0; e < Tile::kChunk; e += C::kBWidth) {
        const int k = slab * Tile::kSlab + chunk * Tile::kChunk + e;
        p.read_b(geometry.b_row(min(n + row + j * kRowStep, p.n() - 1)) + min(k, p.k() - C::kBWidth), values[j] + e);
        if (p.k() % Tile::kSlab != 0 && k >= p.k()) fill<C::kBWidth>(values[j] + e, 0);
      }
    }
    char* to = stage + C::kTileM * kPitch + tile_offset<C::kTileN>(row, chunk);
    UNROLL
    for (int j = 0; j < kRowsB; ++j) store<Tile::kChunk>(reinterpret_cast<B*>(to + j * kRowStep * kPitch), values[j]);
  }

  DEV void copy_b(int slab, char* stage) const {
    UNROLL
    for (int j = 0; j < kRowsB; ++j) {
      constexpr int kAcross = C::kBAlongN ? C::kTileN / Tile::kChunk : 8;
      const int line = threadIdx.x / kAcross + j * (Tile::kThreads / kAcross),
                first = threadIdx.x % kAcross * Tile::kChunk;
      char* to = stage + C::kTileM * kPitch + tile_offset<Tile::kRowsOfB>(line, threadIdx.x % kAcross);
      copy_chunk<C::kBWidth, 0>(to, p.b(), [&](int e, int& offset) INLINED {
        const auto tap = geometry.tap(slab * Tile::kSlab + (C::kBAlongN ? line : first + e));
        const int column = n + (C::kBAlongN ? first + e : line);
        offset = geometry.b_row(column) + tap.b;
        return tap.exists & (column < p.n());
      });
    }
  }

  DEV void load_b(int slab, char* stage) const {
    if constexpr (C::kDecodesB) {
      decode_b(slab, stage);
    } else {
      copy_b(slab, stage);
    }
  }
};
