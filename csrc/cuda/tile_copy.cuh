// Copies tiles between global and shared memory, for all sequences of a block's group at once.
//
// In a copy, each thread handles one position of one sequence, and adjacent threads handle what is
// adjacent in global memory. A thread may therefore copy data that another warp computes with, so
// a __syncthreads must separate each copy from the computation.
#pragma once

#include "smem_tile.cuh"

namespace axattn::cuda {

// Loads a chunk of the position at element `offset`. Channels beyond channel_count are zero.
template <class T>
AXATTN_DEVICE Chunk<T> load_chunk(const GlobalTensor& tensor, Index offset, int chunk_index) {
  const T* src = static_cast<const T*>(tensor.data) + offset +
                 kChannelsPerChunk * chunk_index * tensor.channel_stride;
  const int remaining_channels = tensor.channel_count - kChannelsPerChunk * chunk_index;
  if (remaining_channels <= 0) return {};
  if (tensor.vector_width == kChannelsPerChunk) return *reinterpret_cast<const Chunk<T>*>(src);
  if (tensor.vector_width > 1) {
    const auto* const halves = reinterpret_cast<const HalfChunk<T>*>(src);
    HalfChunk<T> low = halves[0], high{};
    if (remaining_channels > kChannelsPerChunk / 2) high = halves[1];
    return {{low.first, low.second, high.first, high.second}};
  }
  T elements[kChannelsPerChunk] = {};
  AXATTN_UNROLLED_FOR(channel, kChannelsPerChunk) {
    if (channel < remaining_channels) elements[channel] = *src;
    src += tensor.channel_stride;
  }
  Chunk<T> chunk;
  AXATTN_UNROLLED_FOR(pair, kChannelsPerChunk / 2) {
    chunk.pairs[pair] = Packed2<T>::from_elements(elements[2 * pair], elements[2 * pair + 1]);
  }
  return chunk;
}

template <class T>
AXATTN_DEVICE void store_chunk(const GlobalTensor& tensor, Index offset, int chunk_index,
                               Chunk<T> chunk) {
  T* dst = static_cast<T*>(tensor.data) + offset +
           kChannelsPerChunk * chunk_index * tensor.channel_stride;
  const int remaining_channels = tensor.channel_count - kChannelsPerChunk * chunk_index;
  if (remaining_channels <= 0) return;
  if (tensor.vector_width == kChannelsPerChunk) {
    *reinterpret_cast<Chunk<T>*>(dst) = chunk;
  } else if (tensor.vector_width > 1) {
    auto* const halves = reinterpret_cast<HalfChunk<T>*>(dst);
    halves[0] = {chunk.pairs[0], chunk.pairs[1]};
    if (remaining_channels > kChannelsPerChunk / 2) halves[1] = {chunk.pairs[2], chunk.pairs[3]};
  } else {
    AXATTN_UNROLLED_FOR(channel, kChannelsPerChunk) {
      if (channel < remaining_channels) *dst = chunk.pairs[channel / 2].get_element(channel % 2);
      dst += tensor.channel_stride;
    }
  }
}

// The element offset of each sequence of the block's group in each tensor. It is in shared memory.
struct SequenceOffsets {
  Index offsets[kTensorCount][kSequencesPerBlock];
  int sequence_count;  // The last group can have fewer than kSequencesPerBlock.
  unsigned group_index;

  // Each thread computes one offset.
  AXATTN_DEVICE void compute(const KernelParams& params, unsigned table_head, unsigned group) {
    static_assert(kTensorCount * kSequencesPerBlock <= kThreadsPerBlock);
    const int tensor_id = threadIdx.x / kSequencesPerBlock;
    const int sequence = threadIdx.x % kSequencesPerBlock;
    if (tensor_id < kTensorCount) {
      unsigned flat_index =
          table_head * params.sequence_count + group * kSequencesPerBlock + sequence;
      Index offset = 0;
#pragma unroll 1  // If it were unrolled, the strides would occupy registers for the whole kernel.
      for (int dim = 0; dim < kSequenceDimCount; ++dim) {
        offset +=
            flat_index % params.dim_sizes[dim] * params.tensors[tensor_id].sequence_strides[dim];
        flat_index /= params.dim_sizes[dim];
      }
      offsets[tensor_id][sequence] = offset;
    }
    if (threadIdx.x == 0) {
      sequence_count =
          min(kSequencesPerBlock, int(params.sequence_count - group * kSequencesPerBlock));
      group_index = group;
    }
  }
};

// All channels of one position, in a thread's registers. Staging several tensors this way issues
// their global loads together, so that the latencies overlap.
template <class T, int kChunks>
struct RegisterRow {
  Chunk<T> chunks[kChunks];

  AXATTN_DEVICE void store_to_smem(SmemTile<T> (&dst)[kChunks], int row) const {
    AXATTN_UNROLLED_FOR(chunk, kChunks) dst[chunk].at(row) = chunks[chunk];
  }
};

// These return the sequence of the group, and the row of a tile, that this thread copies.
AXATTN_DEVICE int get_copy_sequence(const KernelParams& params) {
  return params.is_sequence_minor ? threadIdx.x % kSequencesPerBlock : threadIdx.x / 32;
}
AXATTN_DEVICE int get_copy_row(const KernelParams& params) {
  return params.is_sequence_minor ? threadIdx.x / kSequencesPerBlock : get_lane();
}

// This thread's part of the copy of one tile of queries or keys. An invalid position, which is
// masked or out of bounds, loads as zero. A masked position also stores as zero.
template <class Traits>
class TileCopy {
  using T = typename Traits::T;

 public:
  const int sequence, row;

  AXATTN_DEVICE TileCopy(const KernelParams& params, const SequenceOffsets& sequences, int tile,
                         TensorId mask_id)
      : sequence(get_copy_sequence(params)),
        row(get_copy_row(params)),
        params_(params),
        sequences_(sequences),
        position_(tile * kTileSize + row),
        is_in_bounds_(sequence < sequences.sequence_count && position_ < params.seqlen),
        is_valid_(is_in_bounds_ &&
                  (!params.tensors[mask_id].data || *get_pointer<std::uint8_t>(mask_id))) {}

  AXATTN_DEVICE bool is_valid() const { return is_valid_; }

  template <class Element>
  AXATTN_DEVICE Element* get_pointer(TensorId tensor_id) const {
    return static_cast<Element*>(params_.tensors[tensor_id].data) + get_offset(tensor_id);
  }

  // Loads from global memory into registers.
  template <int kChunks>
  AXATTN_DEVICE RegisterRow<T, kChunks> load(TensorId tensor_id) const {
    RegisterRow<T, kChunks> result{};
    if (is_valid_) {
      AXATTN_UNROLLED_FOR(chunk, kChunks) {
        result.chunks[chunk] =
            load_chunk<T>(params_.tensors[tensor_id], get_offset(tensor_id), chunk);
      }
    }
    return result;
  }

  // Stores from shared memory to global memory, unless the tensor is absent.
  template <int kChunks>
  AXATTN_DEVICE void store(TensorId tensor_id, SmemTile<T> (&src)[kChunks]) const {
    if (!is_in_bounds_ || !params_.tensors[tensor_id].data) return;
    AXATTN_UNROLLED_FOR(chunk_index, kChunks) {
      Chunk<T> chunk{};
      if (is_valid_) chunk = src[chunk_index].at(row);
      store_chunk(params_.tensors[tensor_id], get_offset(tensor_id), chunk_index, chunk);
    }
  }

 private:
  AXATTN_DEVICE Index get_offset(TensorId tensor_id) const {
    return sequences_.offsets[tensor_id][sequence] +
           position_ * params_.tensors[tensor_id].position_stride;
  }

  const KernelParams& params_;
  const SequenceOffsets& sequences_;
  const int position_;
  const bool is_in_bounds_, is_valid_;
};

}  // namespace axattn::cuda
