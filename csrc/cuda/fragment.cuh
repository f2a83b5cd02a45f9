// Fragments, which are [8, 8] matrices in a warp's registers, and their tensor core products.
//
// Lane 4 * g + t holds columns 2 * t and 2 * t + 1 of row g, as its elements 0 and 1. Every product
// is A @ B^T, so the same layout is valid for both operands and for the result.
#pragma once

#include <cuda_runtime.h>
#include <ptx.h>

#include <type_traits>

#define AXATTN_DEVICE __device__ __forceinline__
#define AXATTN_UNROLLED_FOR(index, count) \
  _Pragma("unroll") for (int index = 0; index < (count); ++index)

namespace axattn::cuda {

using ptx::Word;
enum class Float16 : std::uint16_t {};
enum class BFloat16 : std::uint16_t {};

constexpr Word kFullWarpMask = 0xFFFFFFFF;
AXATTN_DEVICE int get_lane() { return threadIdx.x % 32; }
AXATTN_DEVICE int get_lane_row() { return get_lane() / 4; }
AXATTN_DEVICE int get_lane_column(int element) { return get_lane() % 4 * 2 + element; }

// Reduces `value` over the four lanes that hold one row, and returns the result in all four.
template <class Operator>
AXATTN_DEVICE float allreduce_row(float value, Operator combine) {
  value = combine(value, __shfl_sync(kFullWarpMask, value, get_lane() ^ 1));
  return combine(value, __shfl_sync(kFullWarpMask, value, get_lane() ^ 2));
}

AXATTN_DEVICE float allreduce_row_sum(float value) {
  return allreduce_row(value, [](float left, float right) { return left + right; });
}

// Two adjacent elements, which are one lane's part of a fragment.
template <class T>
struct Packed2 {
  static constexpr bool kIsBFloat16 = std::is_same_v<T, BFloat16>;
  Word bits;

  static AXATTN_DEVICE Packed2 from_elements(T first, T second) {
    return {Word(first) | Word(second) << 16};
  }
  static AXATTN_DEVICE Packed2 from_floats(float first, float second) {
    return {ptx::pack_floats<kIsBFloat16>(first, second)};
  }
  AXATTN_DEVICE T get_element(int element) const { return T(bits >> 16 * element & 0xFFFF); }
  AXATTN_DEVICE float get_float(int element) const {
    if (!kIsBFloat16) return ptx::convert_half_to_float(std::uint16_t(get_element(element)));
    return __uint_as_float(element ? bits & 0xFFFF0000 : bits << 16);
  }
  AXATTN_DEVICE Packed2 mask_elements(bool keep_first, bool keep_second) const {
    return {bits & ((keep_first ? 0xFFFF : 0) | (keep_second ? 0xFFFF0000 : 0))};
  }
  // Returns this lane's part of the transposed fragment. All lanes of the warp must call it.
  AXATTN_DEVICE Packed2 transpose_fragment() const { return {ptx::movmatrix(bits)}; }
};

template <>
struct alignas(8) Packed2<float> {
  float x, y;

  static AXATTN_DEVICE Packed2 from_elements(float first, float second) { return {first, second}; }
  static AXATTN_DEVICE Packed2 from_floats(float first, float second) { return {first, second}; }
  AXATTN_DEVICE float get_element(int element) const { return element ? y : x; }
  AXATTN_DEVICE float get_float(int element) const { return get_element(element); }
  AXATTN_DEVICE Packed2 mask_elements(bool keep_first, bool keep_second) const {
    return {keep_first ? x : 0, keep_second ? y : 0};
  }

  // One shuffle moves the diagonal elements of each [2, 2] block to the transposed block, and a
  // second one moves the off-diagonal elements.
  AXATTN_DEVICE Packed2 transpose_fragment() const {
    const int is_odd_row = get_lane_row() % 2;
    const int block_lane = get_lane_column(0) * 4 + get_lane_row() / 2;
    const float diagonal =
        __shfl_sync(kFullWarpMask, is_odd_row ? y : x, block_lane + 4 * is_odd_row);
    const float off_diagonal =
        __shfl_sync(kFullWarpMask, is_odd_row ? x : y, block_lane + 4 * !is_odd_row);
    return is_odd_row ? Packed2{off_diagonal, diagonal} : Packed2{diagonal, off_diagonal};
  }
};

// Four fragments, as one ldmatrix.x4 loads them.
template <class T>
struct FragmentX4 {
  Packed2<T> fragments[4];
};

// Loads from shared memory. get_row_pointer(fragment, row) returns the address of 8 elements.
template <bool kTransposed, class T, class Function>
AXATTN_DEVICE FragmentX4<T> load_fragments(Function get_row_pointer) {
  FragmentX4<T> result;
  if constexpr (sizeof(T) == 2) {
    Word words[4];
    ptx::ldmatrix<kTransposed>(words, get_row_pointer(get_lane() / 8, get_lane() % 8));
    AXATTN_UNROLLED_FOR(fragment, 4) result.fragments[fragment] = {words[fragment]};
  } else if constexpr (kTransposed) {
    auto load_element = [&](int fragment, int element) {
      return get_row_pointer(fragment, get_lane_column(element))[get_lane_row()];
    };
    AXATTN_UNROLLED_FOR(fragment, 4) {
      result.fragments[fragment] = {load_element(fragment, 0), load_element(fragment, 1)};
    }
  } else {
    AXATTN_UNROLLED_FOR(fragment, 4) {
      result.fragments[fragment] = *reinterpret_cast<const Packed2<T>*>(
          get_row_pointer(fragment, get_lane_row()) + get_lane_column(0));
    }
  }
  return result;
}

// The [16, 8] float32 accumulator of an MMA. Its halves are the fragments of rows 0-7 and 8-15.
struct MmaAccumulator {
  float values[4];

  AXATTN_DEVICE float& at(int half, int element) { return values[2 * half + element]; }

  // Adds A @ B^T, with A: [16, 8 * kSteps] and B: [8, 8 * kSteps]. get_a(half, step) and
  // get_b(step) return their fragments.
  template <int kSteps, class GetA, class GetB>
  AXATTN_DEVICE void accumulate(GetA get_a, GetB get_b) {
    using Operand = decltype(get_b(0));
    if constexpr (std::is_same_v<Operand, Packed2<float>>) {
      accumulate_3xtf32<kSteps>(get_a, get_b);
    } else {
      AXATTN_UNROLLED_FOR(step_pair, kSteps / 2) {
        const int step = 2 * step_pair;
        const Word a[4] = {get_a(0, step).bits, get_a(1, step).bits, get_a(0, step + 1).bits,
                           get_a(1, step + 1).bits};
        ptx::mma<Operand::kIsBFloat16, 2>(values, a, {get_b(step).bits, get_b(step + 1).bits});
      }
      if constexpr (kSteps % 2) {
        ptx::mma<Operand::kIsBFloat16, 1>(values,
                                          {get_a(0, kSteps - 1).bits, get_a(1, kSteps - 1).bits},
                                          {get_b(kSteps - 1).bits});
      }
    }
  }

 private:
  // Splits each float32 into two TF32 numbers, so that three products keep float32 precision.
  // Tensor cores round toward zero, so the result is added to `values` outside of them.
  template <int kSteps, class GetA, class GetB>
  AXATTN_DEVICE void accumulate_3xtf32(GetA get_a, GetB get_b) {
    float product[4] = {};
    AXATTN_UNROLLED_FOR(step, kSteps) {
      const float a[4] = {get_a(0, step).x, get_a(1, step).x, get_a(0, step).y, get_a(1, step).y};
      Word a_high[4], a_low[4], b_high[2], b_low[2];
      AXATTN_UNROLLED_FOR(index, 4) split_tf32(a[index], a_high[index], a_low[index]);
      AXATTN_UNROLLED_FOR(index, 2) {
        split_tf32(get_b(step).get_float(index), b_high[index], b_low[index]);
      }
      ptx::mma_tf32(product, a_low, b_high);
      ptx::mma_tf32(product, a_high, b_low);
      ptx::mma_tf32(product, a_high, b_high);
    }
    AXATTN_UNROLLED_FOR(index, 4) values[index] += product[index];
  }

  static AXATTN_DEVICE void split_tf32(float value, Word& high, Word& low) {
    high = (__float_as_uint(value) + 0x1000) & 0xFFFFE000;
    low = __float_as_uint(value - __uint_as_float(high));
  }
};

// A [32, 8 * kColumnGroups] float32 tile in a warp's registers. Its fragments are indexed by
// (row_group, column_group), where a group is 8 rows or columns. An MMA covers two row groups, and
// `m` numbers these pairs, here and in the callers.
template <int kColumnGroups>
struct AccumulatorTile {
  MmaAccumulator mma[2][kColumnGroups] = {};

  AXATTN_DEVICE float& at(int row_group, int column_group, int element) {
    return mma[row_group / 2][column_group].at(row_group % 2, element);
  }

  // Calls function(row_group, column_group, element, value) for each of this lane's values.
  template <class Function>
  AXATTN_DEVICE void for_each(Function function) {
    AXATTN_UNROLLED_FOR(row_group, 4) AXATTN_UNROLLED_FOR(column_group, kColumnGroups) {
      AXATTN_UNROLLED_FOR(element, 2) {
        function(row_group, column_group, element, at(row_group, column_group, element));
      }
    }
  }

  template <class T>
  AXATTN_DEVICE Packed2<T> convert_fragment(int row_group, int column_group) {
    return Packed2<T>::from_floats(at(row_group, column_group, 0), at(row_group, column_group, 1));
  }
};

}  // namespace axattn::cuda
