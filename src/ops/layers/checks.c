#include "ops/layers/checks.h"

sg_status sg_check_operand(sg_call *call, const char *name, const sg_tensor *tensor, int ndim) {
    SG_TRY(sg_check_floats(call, name, tensor));
    if (tensor->dtype == SG_FLOAT64 && sg_is_native(call)) {
        return SG_FAIL(call, SG_ERROR_DTYPE, "%s is SG_FLOAT64. Use SG_BACKEND_REFERENCE.", name);
    }
    if (tensor->ndim != ndim) {
        return SG_FAIL(call, SG_ERROR_VALUE, "%s has shape %s, but must have %d dimensions.", name,
                       sg_format_list(tensor->shape, tensor->ndim).text, ndim);
    }
    for (int dim = 0; dim < ndim; dim++) {
        SG_TRY(sg_check_limit(call, "A size", tensor->shape[dim], SG_MAX_SIZE));
    }
    return SG_OK;
}

sg_status sg_take_like(sg_call *call, const char *name, const sg_tensor *tensor,
                       const sg_tensor *like, int use, sg_tensor *to) {
    if (tensor == NULL || !sg_present(tensor)) {
        return use & SG_OPTIONAL ? SG_OK : SG_FAIL(call, SG_ERROR_VALUE, "%s is absent.", name);
    }
    SG_TRY(sg_check_operand(call, name, tensor, like->ndim));
    SG_TRY(sg_check_shape(call, name, tensor, like->shape, like->ndim));
    if (to != NULL) {
        *to = *tensor;
    }
    return use & SG_WRITTEN ? sg_check_writable(call, name, tensor) : SG_OK;
}
