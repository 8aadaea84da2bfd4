// The GPU's fusion passes. Each offers nodes to the region of `fuser.root()`.
#pragma once

#include "backends/cuda/device.hpp"
#include "backends/fuser.hpp"

namespace kiln::cuda {

/// Kernels whose results only a Concat reads write straight into its result.
void fuse_concat_output(Fuser& fuser, const Device& device);
/// Element-wise work becomes the end of the kernel that computes one of its operands.
void fuse_follower(Fuser& fuser, const Device& device);
/// Element-wise work on an image computes the two small layers of a gate for its channels.
void fuse_excitation(Fuser& fuser, const Device& device);
/// A Norm computes, and also stores, a sum that later nodes read too.
void fuse_residual(Fuser& fuser, const Device& device);
/// A step of a decoder is mostly the latency of its kernels, so one makes all of an Attention's operands.
void fuse_appends(Fuser& fuser, const Device& device);
/// An Attention computes a bias that would be as large as its scores.
void fuse_bias(Fuser& fuser, const Device& device);
/// The matrix-vector kernel normalises its rows as it stages them.
void fuse_matvec_norm(Fuser& fuser, const Device& device);
/// A Norm is done by the GEMM that makes its rows. The tuner races this and the next two against their parts.
void fuse_norm_output(Fuser& fuser, const Device& device);
/// A max Pool is done by the convolution before it, whose result is never stored.
void fuse_pool(Fuser& fuser, const Device& device);
/// A GEMM reads the result of the one before it from shared memory.
void fuse_chain(Fuser& fuser, const Device& device);
/// A convolution of two tensors that are joined by channel is the sum of a term for each.
void fuse_concat_input(Fuser& fuser, const Device& device);
/// A depthwise convolution and the pointwise ones around it keep their results in shared memory. It is raced too.
void fuse_depthwise(Fuser& fuser, const Device& device);
/// A convolution that repacks its input anyway does the element-wise node before it, such as a cast, on the way.
void fuse_repack_prologue(Fuser& fuser, const Device& device);
/// A GEMM that an epilogue adds becomes more K steps of that epilogue's GEMM.
void fuse_shortcut(Fuser& fuser, const Device& device);
/// A GEMM of the same input that an epilogue reads gets sums of its own in that kernel. It is raced too.
void fuse_gate(Fuser& fuser, const Device& device);
/// A kernel computes an operand where it would have loaded it.
void fuse_producers(Fuser& fuser, const Device& device);

/// Whether no step before the root's reads `value`, which may then be written as late as that. `looks_through` says
/// which earlier users need no step.
bool is_first_read_by_root(const Fuser& fuser, Value value, const std::function<bool(const Node&)>& looks_through);

std::vector<FusionPass> fusion_passes(const Device& device);

}  // namespace kiln::cuda
