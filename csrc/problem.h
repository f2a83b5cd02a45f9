// The input of the CPU and CUDA kernels: attention over the sequences of strided tensors.
// axattn/_core/problem.py defines the formula and the operands, under the same names.
//
// This header is shared by objects built for different instruction sets, and the linker may keep
// any one copy of an inline function. So it must not define a function with external linkage.
#pragma once

#include <cstdint>

namespace axattn {

using Index = std::int64_t;

enum class DType { float16, bfloat16, float32, float64 };

// The values are in the order of OutputMode in axattn/_core/problem.py.
enum class OutputMode { default_output, separate_rel_v, return_lse, score_stats };

// OutputMode::score_stats returns a sum and a sum of squares for each of three score terms.
constexpr int kScoreStatCount = 6;

// The four dimensions that together identify one sequence of one head.
enum SequenceDim { kBatch, kOuter, kInner, kHead, kSequenceDimCount };

// A strided tensor, which is absent if `data` is null. Strides count elements, and 0 broadcasts.
struct TensorRef {
  void* data;
  Index sequence_strides[kSequenceDimCount];
  Index position_stride;  // For a table, this is the row stride; for the bias, the query stride.
  Index channel_stride;   // For the bias, this is the key stride.
};

// The position parameters that are indexed by the offset j - i from query i to key j.
enum TableKind { kRelQ, kRelK, kRelV, kBiasTable, kTableCount };

// The differentiable inputs, or their gradients. q, k and v have the problem's dtype. The others
// are float64 in a float64 problem and float32 otherwise.
struct Operands {
  TensorRef q, k, v;
  TensorRef scale;                // [head_count]
  TensorRef tables[kTableCount];  // [head_count or 1, 2 * radius + 1, channels]
  TensorRef bias;                 // [batch_size, head_count, seqlen_q, seqlen_k]
  TensorRef decomposed_rel;       // [axis_count (as kHead), 2 * max_axis_length - 1, head_dim_qk]
};

struct Problem {
  DType dtype;
  OutputMode output_mode;
  Index dim_sizes[kSequenceDimCount];
  Index seqlen_q, seqlen_k;
  Index head_dim_qk, head_dim_v;
  Index span_left, span_right;        // Query i attends to keys i - span_left to i + span_right.
  Index padded_row_length;            // This is 0 without table_row_offsets.
  Index axis_count, max_axis_length;  // These are 0 without decomposed_rel.
  Index table_radii[kTableCount];
  double scale;             // This applies if inputs.scale is absent.
  Index dropout_threshold;  // dropout_p * 2^24
  Operands inputs;
  TensorRef query_mask, key_mask;
  TensorRef window_indices, table_row_offsets, coordinates;  // int32
  TensorRef mean_shift;     // [head_count, score terms], for OutputMode::score_stats
  TensorRef dropout_seeds;  // int32, one per sequence

  // The forward pass writes these. auxiliary_out is out_rel or lse, depending on output_mode.
  TensorRef out, auxiliary_out;
  TensorRef softmax_stats;  // This is saved for the backward pass, in a backend-specific layout.

  bool is_backward;
  TensorRef grad_out, grad_auxiliary_out;
  Operands grads;  // Only the required ones are present. All but q, k and v are contiguous.
};

static inline bool has_per_head_tables(const Problem& problem) {
  for (int kind = 0; kind < kTableCount; ++kind) {
    if (problem.inputs.tables[kind].sequence_strides[kHead] != 0 ||
        problem.grads.tables[kind].sequence_strides[kHead] != 0) {
      return true;
    }
  }
  return false;
}

}  // namespace axattn
