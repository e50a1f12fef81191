/* The kernel set for AVX-512. */
#include "kernels/avx512/registers.h"

#include "kernels/shared/table.h"

const sg_kernels sg_kernels_avx512 = {.name = "avx512", SHARED_KERNELS};
