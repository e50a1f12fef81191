/* The kernel set for NEON on aarch64. */
#include "kernels/neon/registers.h"

#include "kernels/shared/table.h"

const sg_kernels sg_kernels_neon = {.name = "neon", SHARED_KERNELS};
