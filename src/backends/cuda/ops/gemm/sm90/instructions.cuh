// Hopper's barriers, bulk copies and warpgroup products. Shared-memory addresses are 32-bit.
#pragma once

#include "device/faults.cuh"
#include "ops/gemm/sm90/parameters.cuh"

using namespace kiln::cuda::hopper;

DEV void barrier_init(u32 barrier, u32 count) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(count));
}
DEV void barrier_arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}
DEV void barrier_expect(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}
DEV void barrier_wait(u32 barrier, u32 parity) {
  for (u32 done = 0; !done;) {
    asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
                 : "=r"(done)
                 : "r"(barrier), "r"(parity)
                 : "memory");
  }
}

// True in one thread of the warp.
DEV bool elect() {
  u32 chosen;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(chosen));
  return chosen;
}

// Lets bulk copies and warpgroup products see what this thread wrote to shared memory. A barrier must follow.
DEV void publish_to_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Warpgroup products run in the background, in groups.
DEV void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEV void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int kGroupsLeft>
DEV void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kGroupsLeft) : "memory");
}

// clang-format off
DEV void load_bytes(u32 to, const char* from, u32 bytes, u32 barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(to), "l"(from), "r"(bytes), "r"(barrier) : "memory");
}
// To the same place in both blocks of a pair, whose barriers each count the bytes.
DEV void load_bytes_for_pair(u32 to, const char* from, u32 bytes, u32 barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
               " [%0], [%1], %2, [%3], %4;"
               ::"r"(to), "l"(from), "r"(bytes), "r"(barrier), "h"(u16(3)) : "memory");
}
DEV void arrive_in_block(u32 block, u32 barrier) {
  asm volatile("{.reg .b32 at; mapa.shared::cluster.u32 at, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [at];}"
               ::"r"(barrier), "r"(block) : "memory");
}
DEV void load_tile(u32 to, const TensorMap& map, int column, int row, u32 barrier) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4}], [%2];"
               ::"r"(to), "l"(&map), "r"(barrier), "r"(column), "r"(row) : "memory");
}
DEV void load_batch_tile(u32 to, const TensorMap& map, int column, int row, int inner, int outer, u32 barrier) {
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%3, %4, %5, %6}], [%2];"
               ::"r"(to), "l"(&map), "r"(barrier), "r"(column), "r"(row), "r"(inner), "r"(outer) : "memory");
}
// Wraps over rows and images, fills with zeros, and always counts the whole box on the barrier.
DEV void load_im2col(u32 to, const TensorMap& map, int channel, int x, int y, int image, int dx, int dy, u32 barrier) {
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%3, %4, %5, %6}], [%2], {%7, %8};"
               ::"r"(to), "l"(&map), "r"(barrier), "r"(channel), "r"(x), "r"(y), "r"(image), "h"(u16(dx)), "h"(u16(dy))
               : "memory");
}
DEV void load_im2col(u32 to, const TensorMap& map, int channel, int3 at, int image, int3 tap, u32 barrier) {
  asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%3, %4, %5, %6, %7}], [%2], {%8, %9, %10};"
               ::"r"(to), "l"(&map), "r"(barrier), "r"(channel), "r"(at.x), "r"(at.y), "r"(at.z), "r"(image),
                 "h"(u16(tap.x)), "h"(u16(tap.y)), "h"(u16(tap.z))
               : "memory");
}
DEV void store_tile(const TensorMap& map, int column, int row, u32 from) {
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%2, %3}], [%1];"
               ::"l"(&map), "r"(from), "r"(column), "r"(row) : "memory");
}
DEV void store_image_tile(const TensorMap& map, int channel, int3 at, u32 from) {
  asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%2, %3, %4, %5}], [%1];"
               ::"l"(&map), "r"(from), "r"(channel), "r"(at.x), "r"(at.y), "r"(at.z) : "memory");
}
DEV void prefetch_to_l2(const char* from, u32 bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}
DEV void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

// Writes four words into the shared memory of another block of the cluster, and counts them on that block's barrier.
DEV void send_to_block(u32 block, u32 address, u32 barrier, const u32* words) {
  asm volatile("{.reg .b32 to, bar; mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 bar, %1, %2;"
               "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [to], {%3, %4, %5, %6}, [bar];}"
               ::"r"(address), "r"(barrier), "r"(block), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}
DEV void send_pair_to_block(u32 block, u32 address, u32 barrier, const f32* pair) {
  asm volatile("{.reg .b32 to, bar; mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 bar, %1, %2;"
               "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [to], {%3, %4}, [bar];}"
               ::"r"(address), "r"(barrier), "r"(block), "f"(pair[0]), "f"(pair[1]) : "memory");
}

// An instruction's text cannot come from a template, so a config holds this macro. The operands of `text` are two
// descriptors and then the sums, which `sums`, one of the lists below, binds to registers of the kind `constraint`.
// `multiply_add` adds the product of 64 rows and all the tile's columns, over 32 bytes of K. `pin` keeps the compiler
// from moving a use of the sums across such an asynchronous product.
#define WGMMA_MEMBERS(text, sums, constraint)                                                                  \
  template <class Sums> static DEV void multiply_add(Sums& d, u64 a, u64 b) {                                  \
    asm volatile(text : "+l"(a), "+l"(b), sums(constraint, 0));                                                \
  }                                                                                                            \
  template <class Sums> static DEV void pin(Sums& d) { asm volatile("" : sums(constraint, 0)::"memory"); }
#define SUMS_4(c, i) c(d[i]), c(d[i + 1]), c(d[i + 2]), c(d[i + 3])
#define SUMS_OF_32(c, i) SUMS_4(c, i), SUMS_4(c, i + 4), SUMS_4(c, i + 8), SUMS_4(c, i + 12)
#define SUMS_OF_64(c, i) SUMS_OF_32(c, i), SUMS_OF_32(c, i + 16)
#define SUMS_OF_96(c, i) SUMS_OF_64(c, i), SUMS_OF_32(c, i + 32)
#define SUMS_OF_128(c, i) SUMS_OF_64(c, i), SUMS_OF_64(c, i + 32)
#define SUMS_OF_192(c, i) SUMS_OF_128(c, i), SUMS_OF_64(c, i + 64)
#define SUMS_OF_256(c, i) SUMS_OF_128(c, i), SUMS_OF_128(c, i + 64)
// clang-format on

// A transposed operand lies in squares of 64 by 64 16-bit elements, each of whose rows is one position of K.
constexpr int kSquareBytes = 64 * 128;

// An operand with rows of kRowBytes: its address, the pitches of squares and of eight rows, and the swizzle mode.
template <int kRowBytes, bool kTransposed, int kEightRows = 8 * kRowBytes>
DEV u64 operand_descriptor(u32 address) {
  return (address & 0x3ffff) >> 4 | u64(kTransposed ? kSquareBytes >> 4 : 0) << 16 | u64(kEightRows >> 4) << 32 |
         u64(kRowBytes == 128 ? 1 : 2) << 62;
}

// What one product, over 32 bytes of K, adds to a descriptor.
template <bool kTransposed>
constexpr int kDescriptorStep = (kTransposed ? 16 * 128 : 32) >> 4;
