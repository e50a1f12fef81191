/* The checks that every layer makes of its tensors. */
#ifndef SG_OPS_LAYERS_CHECKS_H
#define SG_OPS_LAYERS_CHECKS_H

#include "runtime/tensor.h"

enum { SG_READ = 0, SG_WRITTEN = 1, SG_OPTIONAL = 2 };

/* Checks the dtype and the layout, and that the tensor has `ndim` sizes within SG_MAX_SIZE. */
sg_status sg_check_operand(sg_call *call, const char *name, const sg_tensor *tensor, int ndim);

/* The same for a tensor that must have the shape of `like`, and which is then copied to `to` if
 * that is given. `use` is a mask of the flags above. An optional tensor may be NULL or absent. */
sg_status sg_take_like(sg_call *call, const char *name, const sg_tensor *tensor,
                       const sg_tensor *like, int use, sg_tensor *to);

static inline bool sg_is_native(const sg_call *call) {
    return call->context.backend == SG_BACKEND_NATIVE;
}

#endif
