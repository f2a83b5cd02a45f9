// Converts between the storage type of a tensor and the accumulator type of the arithmetic.
#pragma once

#include "simd.h"

namespace axattn::AXATTN_ISA {

// The format of float32 and float64 tensors, which need no conversion.
template <class T>
struct NativeFormat {
  using Storage = T;
  using Accumulator = T;
  template <int kSize>
  static AXATTN_INLINE Vec<T, kSize> upcast(Vec<T, kSize> values) { return values; }
  template <int kSize>
  static AXATTN_INLINE Vec<T, kSize> downcast(Vec<T, kSize> values) { return values; }
};

struct Float16Format {
  using Storage = std::uint16_t;
  using Accumulator = float;
  template <int kSize>
  static AXATTN_INLINE Vec<float, kSize> upcast(Vec<Storage, kSize> values) {
    return convert_half_to_float<kSize>(values);
  }
  template <int kSize>
  static AXATTN_INLINE Vec<Storage, kSize> downcast(Vec<float, kSize> values) {
    return convert_float_to_half<kSize>(values);
  }
};

struct BFloat16Format {
  using Storage = std::uint16_t;
  using Accumulator = float;
  template <int kSize>
  static AXATTN_INLINE Vec<float, kSize> upcast(Vec<Storage, kSize> values) {
    using Bits = Vec<std::uint32_t, kSize>;
    return bit_cast<Vec<float, kSize>>(__builtin_convertvector(values, Bits) << 16);
  }
  // Rounds to nearest even, and maps every NaN to the canonical quiet NaN.
  template <int kSize>
  static AXATTN_INLINE Vec<Storage, kSize> downcast(Vec<float, kSize> values) {
    using Bits = Vec<std::uint32_t, kSize>;
    const Bits bits = bit_cast<Bits>(values), rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    return __builtin_convertvector(values == values ? rounded : Bits{} + 0x7FC0,
                                   Vec<Storage, kSize>);
  }
};

// Calls function(format) with the format of `dtype`, whose accumulator type is T.
template <class T, class Function>
AXATTN_INLINE void dispatch_format(DType dtype, Function function) {
  if constexpr (std::is_same_v<T, float>) {
    if (dtype == DType::float16) return function(Float16Format{});
    if (dtype == DType::bfloat16) return function(BFloat16Format{});
  }
  function(NativeFormat<T>{});
}

}  // namespace axattn::AXATTN_ISA
