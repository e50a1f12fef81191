/* What this CPU and its operating system can run, and a thread's floating-point mode. */
#ifndef SG_RUNTIME_CPU_H
#define SG_RUNTIME_CPU_H

#include <stdint.h>

enum {
    SG_CPU_AVX2 = 1,   /* with FMA and F16C */
    SG_CPU_AVX512 = 2, /* F, DQ, BW and VL */
    SG_CPU_AVX512_BF16 = 4,
    /* Its bfloat16 products outrun its float32 ones. AMD's run at twice the rate, and Intel's at as
     * little as half. */
    SG_CPU_FAST_BF16 = 8,
    SG_CPU_AMX = 16, /* tiles of bfloat16, with AVX-512 BF16 and the permission of Linux */
    SG_CPU_NEON_BF16 = 32,
};

int sg_cpu_features(void);

/* Kernels run with rounding to nearest, exceptions masked and subnormal results flushed to zero.
 * One known mode on every thread keeps results independent of which thread ran what, and
 * subnormals from peaked logits would slow some CPUs a hundredfold. Returns the mode to restore. */
uint64_t sg_enter_kernel_mode(void);
void sg_leave_kernel_mode(uint64_t previous);

#endif
