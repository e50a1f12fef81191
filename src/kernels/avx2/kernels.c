/* The kernel set for AVX2 with FMA and F16C. */
#include "kernels/avx2/registers.h"

#include "kernels/shared/table.h"

const sg_kernels sg_kernels_avx2 = {.name = "avx2", SHARED_KERNELS};
