/* The few things that CUDA, HIP and OpenCL spell differently. No other header is needed. */
typedef unsigned short sg_half; /* the bits of a float16 or a bfloat16 */

#if defined(__OPENCL_VERSION__)

#define SG_KERNEL __kernel void
#define SG_FUNCTION static inline __attribute__((always_inline))
#define SG_GLOBAL __global
#define SG_SHARED __local
#define SG_SHARED_POINTER __local
#define SG_THREAD ((int)get_local_id(0))
#define SG_ROW ((sg_long)get_group_id(0))
#define SG_BARRIER() barrier(CLK_LOCAL_MEM_FENCE)
#define expf exp
#define expm1f expm1
#define floorf floor
#define log1pf log1p
#define tanhf tanh
typedef long sg_long;

SG_FUNCTION sg_half to_float16(float value) {
    sg_half bits;
    vstore_half_rte(value, 0, (half *)&bits);
    return bits;
}

SG_FUNCTION float from_float16(sg_half bits) {
    return vload_half(0, (half *)&bits);
}

#else

#define SG_KERNEL extern "C" __global__ void
#define SG_GLOBAL
#define SG_SHARED __shared__
#define SG_SHARED_POINTER
#define SG_THREAD ((int)threadIdx.x)
#define SG_ROW ((sg_long)blockIdx.x)
#define SG_BARRIER() __syncthreads()
typedef long long sg_long;

#if defined(__HIP__)
#define SG_FUNCTION static __device__ inline __attribute__((always_inline))

SG_FUNCTION sg_half to_float16(float value) {
    return __builtin_bit_cast(sg_half, (_Float16)value);
}

SG_FUNCTION float from_float16(sg_half bits) {
    return __builtin_bit_cast(_Float16, bits);
}
#else
#define SG_FUNCTION static __device__ __forceinline__

SG_FUNCTION sg_half to_float16(float value) {
    sg_half bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

SG_FUNCTION float from_float16(sg_half bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}
#endif

#endif

typedef union sg_word {
    float value;
    unsigned int bits;
} sg_word;

SG_FUNCTION float from_bits(unsigned int bits) {
    sg_word word;
    word.bits = bits;
    return word.value;
}

SG_FUNCTION float from_bfloat16(sg_half bits) {
    return from_bits((unsigned int)bits << 16);
}

/* Rounds to the nearest even. */
SG_FUNCTION sg_half to_bfloat16(float value) {
    sg_word word;
    word.value = value;
    const unsigned int nearest = word.bits + 0x7FFFU + (word.bits >> 16 & 1U);
    return value == value ? (sg_half)(nearest >> 16) : (sg_half)0x7FC0U;
}

/* A product that is not fused into a later subtraction. A logit must have one value: if the row's
 * maximum were subtracted from the unrounded product, a huge logit would not cancel with itself. */
SG_FUNCTION float rounded_product(float a, float b) {
#if defined(__OPENCL_VERSION__)
    return a * b; /* OpenCL fuses only within one expression */
#elif defined(__HIP__)
#pragma clang fp contract(off)
    return a * b;
#else
    return __fmul_rn(a, b);
#endif
}
