// Emulates csrc/cuda/ptx/ptx.h in C++, following the fragment layouts of the PTX manual.
#pragma once

#include <cassert>

#include "cuda_runtime.h"

namespace axattn::ptx {

using Word = std::uint32_t;

inline char* get_shared_memory() { return host::get_thread().block->shared_memory.data(); }
inline float exp2(float value) { return value < -126 ? 0 : std::exp2(value); }
inline float convert_half_to_float(std::uint16_t bits) { return std::bit_cast<_Float16>(bits); }

template <bool kIsBFloat16>
Word pack_floats(float low, float high) {
  auto round_to_16_bits = [](float value) -> Word {
    const Word bits = __float_as_uint(value);
    if (!kIsBFloat16) return std::bit_cast<std::uint16_t>(_Float16(value));
    return std::isnan(value) ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  };
  return round_to_16_bits(low) | round_to_16_bits(high) << 16;
}

// These return the PTX manual's groupID and threadID_in_group.
inline int get_group_id() { return threadIdx.x % 32 / 4; }
inline int get_id_in_group() { return threadIdx.x % 4; }

// Returns element [row, column] of the [8, 8] fragment of 16-bit values that the lanes hold in
// their word `word_index`.
template <class GetWord>
Word get_element(GetWord get_word, int word_index, int row, int column) {
  return get_word(4 * row + column / 2, word_index) >> column % 2 * 16 & 0xFFFF;
}

template <bool kTransposed>
void ldmatrix(Word (&dst)[4], const void* row_pointer) {
  const Word address = Word(static_cast<const char*>(row_pointer) - get_shared_memory());
  assert(address % 16 == 0);
  const auto get_word = host::gather_from_warp(address);
  for (int matrix = 0; matrix < 4; ++matrix) {
    auto load_element = [&](int row, int column) -> Word {
      if (kTransposed) std::swap(row, column);
      const char* const src = get_shared_memory() + get_word(8 * matrix + row, 0);
      return reinterpret_cast<const std::uint16_t*>(src)[column];
    };
    const int row = get_group_id(), column = 2 * get_id_in_group();
    dst[matrix] = load_element(row, column) | load_element(row, column + 1) << 16;
  }
}

inline Word movmatrix(Word fragment) {
  const auto get_word = host::gather_from_warp(fragment);
  const int row = get_group_id(), column = 2 * get_id_in_group();
  return get_element(get_word, 0, column, row) | get_element(get_word, 0, column + 1, row) << 16;
}

// Adds the sum over k < k_size of get_a(row, k) * get_b(k, column) to this lane's four elements of
// the [16, 8] accumulator. It rounds toward zero, as tensor cores do.
template <class GetA, class GetB>
void accumulate_product(float (&acc)[4], int k_size, GetA get_a, GetB get_b) {
  for (int index = 0; index < 4; ++index) {
    const int row = get_group_id() + index / 2 * 8, column = 2 * get_id_in_group() + index % 2;
    double sum = acc[index];
    for (int k = 0; k < k_size; ++k) sum += double(get_a(row, k)) * get_b(k, column);
    acc[index] = float(sum);
    if (std::abs(acc[index]) > std::abs(sum)) acc[index] = std::nextafter(acc[index], 0.f);
  }
}

template <bool kIsBFloat16, int kSteps>
void mma(float (&acc)[4], const Word (&a)[2 * kSteps], const Word (&b)[kSteps]) {
  const auto get_word =
      host::gather_from_warp(a[0], a[1], a[2 * kSteps - 2], a[2 * kSteps - 1], b[0], b[kSteps - 1]);
  auto to_float = [](Word bits) {
    return kIsBFloat16 ? __uint_as_float(bits << 16) : convert_half_to_float(bits);
  };
  accumulate_product(
      acc, 8 * kSteps,
      [&](int row, int k) {
        return to_float(get_element(get_word, k / 8 * 2 + row / 8, row % 8, k % 8));
      },
      [&](int k, int column) { return to_float(get_element(get_word, 4 + k / 8, column, k % 8)); });
}

inline void mma_tf32(float (&acc)[4], const Word (&a)[4], const Word (&b)[2]) {
  const auto get_word = host::gather_from_warp(a[0], a[1], a[2], a[3], b[0], b[1]);
  auto to_float = [](Word bits) { return __uint_as_float(bits & 0xFFFFE000); };
  accumulate_product(
      acc, 8,
      [&](int row, int k) { return to_float(get_word(row % 8 * 4 + k % 4, k / 4 * 2 + row / 8)); },
      [&](int k, int column) { return to_float(get_word(column * 4 + k % 4, 4 + k / 4)); });
}

}  // namespace axattn::ptx
