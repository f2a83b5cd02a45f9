// Wrappers for the PTX instructions that CUDA C++ does not expose. All inline PTX is in this file.
// It is found through the include path, so that the tests can substitute a C++ emulation and run
// the kernels on the host.
//
// Fragments follow the PTX manual: lane 4 * g + t holds columns 2 * t and 2 * t + 1 of row g.
#pragma once

#include <cstdint>

namespace axattn::ptx {

using Word = std::uint32_t;

__device__ inline char* get_shared_memory() {
  extern __shared__ __align__(16) char bytes[];
  return bytes;
}

__device__ inline float exp2(float value) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

// Rounds two floats to 16 bits, and packs them into the low and the high half of a word.
template <bool kIsBFloat16>
__device__ Word pack_floats(float low, float high) {
  Word packed;
  if constexpr (kIsBFloat16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(packed) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(packed) : "f"(high), "f"(low));
  }
  return packed;
}

__device__ inline float convert_half_to_float(std::uint16_t bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// Loads four [8, 8] matrices of 16-bit values. Each lane passes the address of row lane % 8 of
// matrix lane / 8.
template <bool kTransposed>
__device__ void ldmatrix(Word (&dst)[4], const void* row_pointer) {
  const Word address = Word(__cvta_generic_to_shared(row_pointer));
#define AXATTN_LDMATRIX(qualifier)                                                          \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" qualifier ".shared.b16 {%0,%1,%2,%3}, [%4];" \
               : "=r"(dst[0]), "=r"(dst[1]), "=r"(dst[2]), "=r"(dst[3]) : "r"(address) : "memory")
  if constexpr (kTransposed) {
    AXATTN_LDMATRIX(".trans");
  } else {
    AXATTN_LDMATRIX("");
  }
}

// Transposes an [8, 8] matrix of 16-bit values.
__device__ inline Word movmatrix(Word fragment) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(fragment));
  return fragment;
}

// The suffix of each macro gives the register counts of the operands a and b.
#define AXATTN_MMA(qualifiers, operands, ...)                                                    \
  asm volatile("mma.sync.aligned." qualifiers ".f32 {%0,%1,%2,%3}, " operands ", {%0,%1,%2,%3};" \
               : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3]) : __VA_ARGS__)
#define AXATTN_MMA_2_1(qualifiers) \
  AXATTN_MMA(qualifiers, "{%4,%5}, {%6}", "r"(a[0]), "r"(a[1]), "r"(b[0]))
#define AXATTN_MMA_4_2(qualifiers)                                                             \
  AXATTN_MMA(qualifiers, "{%4,%5,%6,%7}, {%8,%9}", "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), \
             "r"(b[0]), "r"(b[1]))

// Computes acc += a @ b in 16 bits. a: [16, 8 * kSteps], b: [8 * kSteps, 8], acc: [16, 8].
template <bool kIsBFloat16, int kSteps>
__device__ void mma(float (&acc)[4], const Word (&a)[2 * kSteps], const Word (&b)[kSteps]) {
  if constexpr (kSteps == 1 && kIsBFloat16) AXATTN_MMA_2_1("m16n8k8.row.col.f32.bf16.bf16");
  if constexpr (kSteps == 1 && !kIsBFloat16) AXATTN_MMA_2_1("m16n8k8.row.col.f32.f16.f16");
  if constexpr (kSteps == 2 && kIsBFloat16) AXATTN_MMA_4_2("m16n8k16.row.col.f32.bf16.bf16");
  if constexpr (kSteps == 2 && !kIsBFloat16) AXATTN_MMA_4_2("m16n8k16.row.col.f32.f16.f16");
}

// Computes acc += a @ b in TF32. a: [16, 8], b: [8, 8], acc: [16, 8]. In a and b, lane 4 * g + t
// holds indices t and t + 4 of the reduction dimension.
__device__ inline void mma_tf32(float (&acc)[4], const Word (&a)[4], const Word (&b)[2]) {
  AXATTN_MMA_4_2("m16n8k8.row.col.f32.tf32.tf32");
}

}  // namespace axattn::ptx
