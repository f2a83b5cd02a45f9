// SIMD vectors, built on the GCC and Clang vector extensions. All intrinsics are in this file.
//
// This header and its dependents are compiled once per instruction set, into the namespace
// AXATTN_ISA. They must not use function templates of the standard library, because the linker
// would share the instantiations between instruction sets.
#pragma once

#include <type_traits>
#include <utility>

#include "plan.h"

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#define AXATTN_INLINE inline __attribute__((always_inline))
#define AXATTN_LAMBDA __attribute__((always_inline))
#define AXATTN_UNROLL _Pragma("GCC unroll 16")

namespace axattn::AXATTN_ISA {

// kBlockM is the maximum row count of an accumulator tile.
#if defined(__AVX512F__)
constexpr int kVectorBytes = 64, kBlockM = 4;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32, kBlockM = 3;
#elif defined(__aarch64__)
constexpr int kVectorBytes = 16, kBlockM = 4;
#else
constexpr int kVectorBytes = 16, kBlockM = 2;
#endif
// The row count of a tile whose rows are channels. It divides kBlockN, the channel padding.
constexpr int kBlockD = kBlockM / 2 * 2;

template <class T>
constexpr int kLaneCount = kVectorBytes / sizeof(T) < kBlockN ? kBlockN : kVectorBytes / sizeof(T);

template <class T, int kSize>
struct VectorType {
  typedef T type __attribute__((vector_size(sizeof(T) * kSize)));
};
template <class T, int kSize = kLaneCount<T>>
using Vec = typename VectorType<T, kSize>::type;

// The integer type of the size of T. A comparison returns a Mask, with all bits set where true.
template <class T>
using Int = std::conditional_t<sizeof(T) == 4, std::int32_t, std::int64_t>;
template <class T>
using Mask = Vec<Int<T>, kLaneCount<T>>;

template <class Vector>
using Element = std::decay_t<decltype(std::declval<Vector>()[0])>;
template <class Vector>
constexpr int kVectorSize = sizeof(Vector) / sizeof(Element<Vector>);

template <class T>
AXATTN_INLINE T min(T left, T right) { return left < right ? left : right; }
template <class T>
AXATTN_INLINE T max(T left, T right) { return left > right ? left : right; }

template <class To, class From>
AXATTN_INLINE To bit_cast(From value) { return __builtin_bit_cast(To, value); }

template <class T>
AXATTN_INLINE Vec<T> splat(T value) { return value - Vec<T>{}; }

template <class Vector>
AXATTN_INLINE Vector load(const void* src) {
  Vector vector;
  __builtin_memcpy(&vector, src, sizeof vector);
  return vector;
}

template <class Vector>
AXATTN_INLINE void store(void* dst, Vector vector) {
  __builtin_memcpy(dst, &vector, sizeof vector);
}

// Returns {0, 1, 2, ...}.
template <class T>
AXATTN_INLINE Mask<T> get_lane_indices() {
  Mask<T> indices{};
  AXATTN_UNROLL for (int lane = 0; lane < kLaneCount<T>; ++lane) indices[lane] = lane;
  return indices;
}

// These tell whether Vec<T, kSize> has a masked store or load instruction.
template <class T, int kSize>
constexpr bool kHasMaskedStore = kSize == 16;
template <class T, int kSize>
constexpr bool kHasMaskedLoad =
    kHasMaskedStore<T, kSize> || (kSize == 8 && std::is_same_v<T, float>);

// Replaces lanes [start, stop) of `vector` with src[start:stop], and reads no other memory.
template <class Vector>
AXATTN_INLINE Vector load_masked(Vector vector, const Element<Vector>* src, int start, int stop) {
#if defined(__AVX512F__)
  const __mmask16 mask = __mmask16((1u << stop) - (1u << start));
  if constexpr (sizeof(Vector) == 64 && sizeof(*src) == 4) {
    return _mm512_mask_loadu_ps(vector, mask, src);
  }
  if constexpr (sizeof(Vector) == 32 && sizeof(*src) == 2) {
    return bit_cast<Vector>(_mm256_mask_loadu_epi16(bit_cast<__m256i>(vector), mask, src));
  }
#elif defined(__AVX2__)
  if constexpr (sizeof(Vector) == 32 && sizeof(*src) == 4) {
    const Mask<float> mask =
        (get_lane_indices<float>() >= start) & (get_lane_indices<float>() < stop);
    return mask ? Vector(_mm256_maskload_ps(src, bit_cast<__m256i>(mask))) : vector;
  }
#endif
  for (int lane = start; lane < stop; ++lane) vector[lane] = src[lane];
  return vector;
}

// Stores lanes [start, stop) of `vector` to dst[start:stop], and writes no other memory.
template <class Vector>
AXATTN_INLINE void store_masked(Element<Vector>* dst, Vector vector, int start, int stop) {
#if defined(__AVX512F__)
  const __mmask16 mask = __mmask16((1u << stop) - (1u << start));
  if constexpr (sizeof(Vector) == 64 && sizeof(*dst) == 4) {
    return _mm512_mask_storeu_ps(dst, mask, vector);
  }
  if constexpr (sizeof(Vector) == 32 && sizeof(*dst) == 2) {
    return _mm256_mask_storeu_epi16(dst, mask, bit_cast<__m256i>(vector));
  }
#endif
  for (int lane = start; lane < stop; ++lane) dst[lane] = vector[lane];
}

// A subvector has kBlockN = 4 lanes. Returns lanes [4 * kIndex, 4 * kIndex + 4) of `vector`.
template <int kIndex, class Vector>
AXATTN_INLINE Vec<Element<Vector>, kBlockN> extract_subvector(Vector vector) {
#if defined(__AVX512F__)
  if constexpr (std::is_same_v<Vector, Vec<float>>) {
    return _mm512_maskz_extractf32x4_ps(0xF, vector, kIndex);
  }
#elif defined(__AVX2__)
  if constexpr (std::is_same_v<Vector, Vec<float>>) return _mm256_extractf128_ps(vector, kIndex);
#endif
  return Vec<Element<Vector>, kBlockN>{vector[4 * kIndex], vector[4 * kIndex + 1],
                                       vector[4 * kIndex + 2], vector[4 * kIndex + 3]};
}

// Calls function(index, subvector) for each subvector of `vector`.
template <int kIndex = 0, class Vector, class Function>
AXATTN_INLINE void for_each_subvector(Vector vector, Function function) {
  function(kIndex, extract_subvector<kIndex>(vector));
  if constexpr ((kIndex + 1) * kBlockN < kVectorSize<Vector>) {
    for_each_subvector<kIndex + 1>(vector, function);
  }
}

// Concatenates get_subvector(0), get_subvector(1), ... to a full vector.
template <class T, class Function>
AXATTN_INLINE Vec<T> concat_subvectors(Function get_subvector) {
#if defined(__AVX512F__)
  if constexpr (std::is_same_v<T, float>) {
    const __m512 low =
        _mm512_insertf32x4(_mm512_castps128_ps512(get_subvector(0)), get_subvector(1), 1);
    return _mm512_insertf32x4(_mm512_insertf32x4(low, get_subvector(2), 2), get_subvector(3), 3);
  }
#elif defined(__AVX2__)
  if constexpr (std::is_same_v<T, float>) {
    return _mm256_set_m128(get_subvector(1), get_subvector(0));
  }
#endif
  Vec<T> vector{};
  AXATTN_UNROLL for (int lane = 0; lane < kLaneCount<T>; ++lane) {
    vector[lane] = get_subvector(lane / kBlockN)[lane % kBlockN];
  }
  return vector;
}

// Fills each lane from lane Pattern::get_source_lane of the concatenation of `left` and `right`.
template <class Pattern, class Vector, int... kLanes>
AXATTN_INLINE Vector shuffle(Vector left, Vector right, std::integer_sequence<int, kLanes...>) {
#if defined(__clang__)
  return __builtin_shufflevector(left, right,
                                 Pattern::get_source_lane(kLanes, kVectorSize<Vector>)...);
#else
  return __builtin_shuffle(
      left, right, Mask<Element<Vector>>{Pattern::get_source_lane(kLanes, kVectorSize<Vector>)...});
#endif
}

template <class Pattern, class Vector>
AXATTN_INLINE Vector shuffle(Vector left, Vector right) {
  return shuffle<Pattern>(left, right, std::make_integer_sequence<int, kVectorSize<Vector>>{});
}

// Within each group of kGroupSize lanes, this pattern alternates blocks of kBlockSize lanes from
// the low (kHalf = 0) or high (kHalf = 1) half of the two inputs, like x86's unpack instructions.
template <int kGroupSize, int kBlockSize, int kHalf>
struct InterleavePattern {
  static constexpr int get_source_lane(int lane, int vector_size) {
    const int block = lane % kGroupSize / kBlockSize;
    return lane / kGroupSize * kGroupSize + kHalf * kGroupSize / 2 + block / 2 * kBlockSize +
           lane % kBlockSize + block % 2 * vector_size;
  }
};

// Replaces `left` with the interleaved low halves, and `right` with the interleaved high halves.
template <int kGroupSize, int kBlockSize, class Vector>
AXATTN_INLINE void interleave(Vector& left, Vector& right) {
  const Vector low = shuffle<InterleavePattern<kGroupSize, kBlockSize, 0>>(left, right);
  right = shuffle<InterleavePattern<kGroupSize, kBlockSize, 1>>(left, right);
  left = low;
}

// Transposes each [4, 4] block of four vectors.
template <class Vector>
AXATTN_INLINE void transpose_4x4_blocks(Vector* rows) {
  Vector row0 = rows[0], row1 = rows[1], row2 = rows[2], row3 = rows[3];
  interleave<4, 1>(row0, row1), interleave<4, 1>(row2, row3);
  interleave<4, 2>(row0, row2), interleave<4, 2>(row1, row3);
  rows[0] = row0, rows[1] = row2, rows[2] = row1, rows[3] = row3;
}

// Transposes a square matrix that has one vector per row.
template <int kBlockSize = kBlockN, class Vector>
AXATTN_INLINE void transpose(Vector* rows) {
  if constexpr (kBlockSize < kVectorSize<Vector>) {
    AXATTN_UNROLL for (int row = 0; row < kVectorSize<Vector>; ++row) {
      if (!(row & kBlockSize)) {
        interleave<2 * kBlockSize, kBlockSize>(rows[row], rows[row + kBlockSize]);
      }
    }
    transpose<2 * kBlockSize>(rows);
  } else {
    AXATTN_UNROLL for (int row = 0; row < kVectorSize<Vector>; row += kBlockN) {
      transpose_4x4_blocks(rows + row);
    }
  }
}

// Returns the horizontal sum of each of four vectors.
template <class Vector>
AXATTN_INLINE Vec<Element<Vector>, kBlockN> reduce_lanes(Vector row0, Vector row1, Vector row2,
                                                         Vector row3) {
  interleave<4, 1>(row0, row1), interleave<4, 1>(row2, row3);
  row0 += row1, row2 += row3;
  interleave<4, 2>(row0, row2);
  Vec<Element<Vector>, kBlockN> sums{};
  for_each_subvector(row0 + row2, [&](int index, auto subvector) AXATTN_LAMBDA {
    sums = index ? sums + subvector : subvector;
  });
  return sums;
}

// Converts the bit patterns of IEEE half-precision numbers to float.
template <int kSize>
AXATTN_INLINE Vec<float, kSize> convert_half_to_float(Vec<std::uint16_t, kSize> half) {
#if defined(__AVX512F__)
  if constexpr (kSize == 16) return _mm512_maskz_cvtph_ps(0xFFFF, bit_cast<__m256i>(half));
#endif
#if defined(__AVX2__)
  if constexpr (kSize == 8) return _mm256_cvtph_ps(bit_cast<__m128i>(half));
  if constexpr (kSize == 4) return _mm_cvtph_ps(_mm_cvtsi64_si128(bit_cast<long long>(half)));
#endif
  using Floats = Vec<float, kSize>;
  using Bits = Vec<std::uint32_t, kSize>;
  const Bits bits = __builtin_convertvector(half, Bits), magnitude = (bits & 0x7FFF) << 13;
  const Bits normal = magnitude + (112u << 23), inf_or_nan = magnitude | 0x7F800000;
  const Bits subnormal = bit_cast<Bits>(bit_cast<Floats>(normal + (1u << 23)) - 0x1p-14f);
  const Bits result = magnitude < (1u << 23)     ? subnormal
                      : magnitude >= (31u << 23) ? inf_or_nan
                                                 : normal;
  return bit_cast<Floats>(result | (bits & 0x8000) << 16);
}

// Rounds floats to the nearest IEEE half-precision numbers, and returns their bit patterns.
template <int kSize>
AXATTN_INLINE Vec<std::uint16_t, kSize> convert_float_to_half(Vec<float, kSize> values) {
  using Halves = Vec<std::uint16_t, kSize>;
#if defined(__AVX512F__)
  if constexpr (kSize == 16) return bit_cast<Halves>(_mm512_maskz_cvtps_ph(0xFFFF, values, 0));
#endif
#if defined(__AVX2__)
  if constexpr (kSize == 8) return bit_cast<Halves>(_mm256_cvtps_ph(values, 0));
  if constexpr (kSize == 4) return bit_cast<Halves>(_mm_cvtsi128_si64(_mm_cvtps_ph(values, 0)));
#endif
  using Floats = Vec<float, kSize>;
  using Bits = Vec<std::uint32_t, kSize>;
  const Bits bits = bit_cast<Bits>(values), magnitude = bits & 0x7FFFFFFF;
  const Bits normal = (magnitude - (112u << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
  // The floating-point addition of 0.5 rounds a subnormal result.
  const Bits subnormal = bit_cast<Bits>(bit_cast<Floats>(magnitude) + 0.5f) - (126u << 23);
  const Bits inf_or_nan = magnitude > 0x7F800000 ? Bits{} + 0x7E00 : Bits{} + 0x7C00;
  const Bits result = magnitude < (113u << 23)    ? subnormal
                      : magnitude >= (143u << 23) ? inf_or_nan
                                                  : normal;
  return __builtin_convertvector(result | (bits >> 16 & 0x8000), Halves);
}

}  // namespace axattn::AXATTN_ISA
