/* Picks the kernel set for a call. */
#ifndef SG_RUNTIME_DISPATCH_H
#define SG_RUNTIME_DISPATCH_H

#include "runtime/call.h"

/* Sets call->kernels from context.isa, SUREGRAD_ISA or the CPU, in that order. */
sg_status sg_select_kernels(sg_call *call);

#endif
