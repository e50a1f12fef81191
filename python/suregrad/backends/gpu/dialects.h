/* The few things that CUDA, HIP and OpenCL spell differently. No other header is needed. */
#if defined(__OPENCL_VERSION__)

#define SG_KERNEL __kernel void
#define SG_FUNCTION static inline
#define SG_GLOBAL __global
#define SG_SHARED __local
#define SG_THREAD ((int)get_local_id(0))
#define SG_ROW ((sg_long)get_group_id(0))
#define SG_BARRIER() barrier(CLK_LOCAL_MEM_FENCE)
#define expf exp
#define tanhf tanh
typedef long sg_long;

SG_FUNCTION unsigned short to_float16(float value) {
    unsigned short bits;
    vstore_half_rte(value, 0, (half *)&bits);
    return bits;
}

SG_FUNCTION float from_float16(unsigned short bits) {
    return vload_half(0, (half *)&bits);
}

#else

#define SG_KERNEL extern "C" __global__ void
#define SG_FUNCTION static __device__ inline
#define SG_GLOBAL
#define SG_SHARED __shared__
#define SG_THREAD ((int)threadIdx.x)
#define SG_ROW ((sg_long)blockIdx.x)
#define SG_BARRIER() __syncthreads()
typedef long long sg_long;

#if defined(__HIP__)
SG_FUNCTION unsigned short to_float16(float value) {
    return __builtin_bit_cast(unsigned short, (_Float16)value);
}

SG_FUNCTION float from_float16(unsigned short bits) {
    return __builtin_bit_cast(_Float16, bits);
}
#else
SG_FUNCTION unsigned short to_float16(float value) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

SG_FUNCTION float from_float16(unsigned short bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}
#endif

#endif
