/* The kernel set for any CPU. */
#include "kernels/generic/registers.h"

#include "kernels/shared/table.h"

const sg_kernels sg_kernels_generic = {.name = "generic", SHARED_KERNELS};
