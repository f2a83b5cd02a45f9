// The compile-time traits of the kernels, and their argument KernelParams, which plan.h builds.
#pragma once

#include "../problem.h"

namespace axattn::cuda {

constexpr int kTileSize = 32;         // A warp's score tile is [kTileSize queries, kTileSize keys].
constexpr int kChannelsPerChunk = 8;  // Head dimensions are padded to whole chunks.
constexpr int kRelTableCount = kBiasTable;  // rel_q, rel_k and rel_v

// A warp processes one sequence, and a thread block a group of adjacent sequences, which share
// global memory sectors and the tables. Groups of eight would share more, but two such blocks per
// SM would leave too few registers per thread.
constexpr int kSequencesPerBlock = 4, kThreadsPerBlock = 32 * kSequencesPerBlock;

// One instantiation of the kernels.
template <class Element, int kMaxHeadDimQk, int kMaxHeadDimV>
struct KernelTraits {
  using T = Element;
  static constexpr int kQkChunks = kMaxHeadDimQk / kChannelsPerChunk;
  static constexpr int kVChunks = kMaxHeadDimV / kChannelsPerChunk;
  static constexpr int kTableChunks = 2 * kQkChunks + kVChunks;  // rel_q, rel_k, then rel_v

  // The launch bounds request as many blocks per SM as possible without register spills, so that
  // one block can compute while another loads.
  static constexpr int get_forward_blocks_per_sm(bool has_out_rel) {
    if (sizeof(T) == 4 || (has_out_rel && kVChunks > 2)) return 2;
    return kVChunks == 1 && !has_out_rel ? 4 : 3;
  }
  static constexpr int kBackwardBlocksPerSm = sizeof(T) == 2 && kQkChunks == 1 ? 3 : 2;

  // The forward kernel prefetches the next tile of k and v if it has enough registers.
  static constexpr bool kPrefetchKv = sizeof(T) == 2 && kQkChunks == 1;
};

// The tensors that have an offset per sequence. kHeadIndex has no data, and its strides make its
// offset equal to the head index.
enum TensorId {
  kQ, kK, kV, kOut, kOutRel, kGradOut, kGradOutRel, kGradQ, kGradK, kGradV, kQueryMask, kKeyMask,
  kSoftmaxStats, kScale, kHeadIndex, kTensorCount
};

struct GlobalTensor : TensorRef {
  int channel_count;  // This is 0 for an absent tensor.
  int vector_width;   // elements per load or store: kChannelsPerChunk, half of that, or 1
};

// Each block of the backward kernel accumulates the gradients of the tables and the scale in its
// own partial sum. One partial sum is [kTableChunks, offset_count, kChannelsPerChunk] for the
// tables, followed by [kSequencesPerBlock, head_count] for the scale. reduce.cuh adds them up.
struct GradWorkspace {
  float* data;       // [split_count, table_head_count, partial_numel]
  int split_count;   // the number of blocks that share the sequences of one table head
  int table_origin;  // the index of relative offset 0, which is a multiple of kTileSize, minus 1
  int offset_count;
  Index scale_start, partial_numel;
};

struct KernelParams {
  // The sequence dimensions, here and in the strides of `tensors`, are sorted by their stride in v.
  // If each head has its own tables, the head dimension is last.
  unsigned dim_sizes[kSequenceDimCount];
  GlobalTensor tensors[kTensorCount];
  bool is_sequence_minor;  // Adjacent sequences are closer in memory than adjacent positions.
  bool has_out_rel;        // The rel_v term of the output goes to kOutRel instead of kOut.

  int head_count, table_head_count;      // table_head_count is 1 if all heads share the tables.
  unsigned sequence_count, group_count;  // per table head
  int seqlen, tile_count, span_left, span_right;
  float scale;
  GlobalTensor tables[kRelTableCount];
  int table_radii[kRelTableCount];

  TensorRef grad_tables[kRelTableCount], grad_scale;
  GradWorkspace workspace;
  float* dq_accum;  // [blocks, tile_count, values per thread, kThreadsPerBlock]
};

}  // namespace axattn::cuda
