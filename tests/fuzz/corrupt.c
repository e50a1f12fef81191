#include "corrupt.h"

#include <math.h>

#include "choices.h"
#include "tensors.h"

void corrupt_tensor(sg_tensor *tensor, role kind) {
    const int64_t fault = element_count(tensor) > 0 && tensor->ndim > 0 ? choose(9) : 0;
    const int64_t dim = fault > 0 ? choose(tensor->ndim) : 0;
    if (fault == 1) {
        tensor->ndim = ONE_OF(int32_t, -1, SG_MAX_DIMS + 1, INT32_MAX, INT32_MIN);
    } else if (fault == 2) {
        tensor->shape[dim] = ONE_OF(int64_t, -1, INT64_MIN, (int64_t)1 << 62, INT64_MAX);
    } else if (fault == 3) {
        tensor->strides[dim] = ONE_OF(int64_t, INT64_MIN, INT64_MAX, (int64_t)1 << 61);
    } else if (fault == 4) {
        tensor->data = one_in(2) ? NULL : (char *)tensor->data + 1;
    } else if (fault == 5) {
        tensor->dtype = tensor->dtype >= SG_INT32 ? SG_FLOAT32 : SG_INT32;
    } else if (fault == 6 && kind != ANY_SHAPE) {
        tensor->shape[dim] += ONE_OF(int64_t, -1, 1, (int64_t)1 << 32);
    } else if (fault == 7 && kind != ANY_SHAPE) {
        tensor->ndim--;
    } else if (fault == 8 && kind == OUTPUT && tensor->shape[dim] > 1) {
        tensor->strides[dim] = 0;
    } else {
        tensor->dtype = ONE_OF(int32_t, -1, SG_INT64 + 1, INT32_MAX);
    }
}

bool make_overlap(sg_tensor *output, const sg_tensor *other) {
    if (output == other || element_count(output) == 0 || element_count(other) == 0) {
        return false;
    }
    char *own = element_at(output, choose(element_count(output)));
    char *met = element_at(other, choose(element_count(other)));
    met += choose(element_size(other->dtype));
    met -= (uintptr_t)met % (uintptr_t)element_size(output->dtype);
    output->data = met - (own - (char *)output->data);
    return true;
}

bool change_values(const sg_tensor *tensor) {
    for (int64_t position = 0; position < element_count(tensor); position++) {
        set_element(tensor, position, 5.0); /* beyond the range of every random tensor */
    }
    return element_count(tensor) > 0;
}

void change_problem(sg_problem *problem) {
    const int64_t fault = choose(5);
    if (fault == 0) {
        problem->softcap = 7.0;
    } else if (fault == 1) {
        problem->round_to = problem->round_to == SG_NONE ? SG_BFLOAT16 : SG_NONE;
    } else if (fault == 2 || !change_values(fault == 3 ? &problem->weight : &problem->bias)) {
        problem->logit_scale += 0.25;
    }
}

void corrupt_struct_size(size_t *size) {
    *size = ONE_OF(size_t, 0, *size - 1, SIZE_MAX);
}

double choose_non_finite(void) {
    return ONE_OF(double, NAN, INFINITY, -INFINITY);
}

/* Returns false if the problem has no label that is read. */
static bool corrupt_label(sg_problem *problem) {
    const int64_t tokens = element_count(&problem->target);
    const sg_tensor *input = &problem->input;
    const int64_t vocab =
        problem->weight.dtype != SG_NONE ? problem->weight.shape[0] : input->shape[input->ndim - 1];
    if (tokens == 0) {
        return false;
    }
    const double beyond = problem->target.dtype == SG_INT64 ? 0x1p32 : INT32_MAX;
    set_element(&problem->target, choose(tokens), ONE_OF(double, (double)vocab, -2, beyond));
    problem->shift = 0;
    return true;
}

static void corrupt_operand(sg_problem *problem, sg_gradients *gradients) {
    sg_tensor *input = &problem->input;
    const int64_t fault = choose(6);
    if (fault == 0) {
        input->ndim = 0;
    } else if (fault == 1) {
        input->shape[input->ndim - 1] = problem->weight.shape[1] = 0;
    } else if (fault == 2 && problem->weight.dtype != SG_NONE) {
        problem->weight.shape[1]++;
    } else if (fault == 3 && gradients != NULL && element_count(input) > 0) {
        gradients->input = *input;
    } else if (fault == 4) {
        corrupt_tensor(&problem->token_scale, ANY_SHAPE);
    } else {
        corrupt_tensor(one_in(2) ? input : &problem->weight, ANY_SHAPE);
    }
}

static void corrupt_option(sg_problem *problem) {
    switch (choose(5)) {
    case 0:
        problem->shift = ONE_OF(int64_t, -1, INT64_MIN);
        break;
    case 1:
        problem->logit_scale = ONE_OF(double, choose_non_finite(), 1e39);
        break;
    case 2:
        problem->softcap = ONE_OF(double, choose_non_finite(), -1.0, 1e-21, 1e21);
        break;
    case 3:
        problem->round_to = ONE_OF(int64_t, -1, SG_FLOAT32, ((int64_t)1 << 32) + SG_BFLOAT16);
        break;
    default:
        corrupt_struct_size(&problem->struct_size);
    }
}

static bool overlap_gradient(const sg_problem *problem, sg_gradients *gradients) {
    return make_overlap(
        ONE_OF(sg_tensor *, &gradients->input, &gradients->weight, &gradients->bias),
        ONE_OF(const sg_tensor *, &problem->input, &problem->weight, &problem->bias,
               &problem->target, &problem->token_scale, &gradients->input, &gradients->weight));
}

void corrupt_problem(sg_problem *problem, sg_gradients *gradients) {
    if (gradients != NULL && one_in(3) && overlap_gradient(problem, gradients)) {
        return;
    }
    const int64_t fault = choose(7);
    if (fault == 0) {
        corrupt_operand(problem, gradients);
    } else if (fault <= 2) {
        corrupt_tensor(
            ONE_OF(sg_tensor *, &problem->bias, &problem->target, &problem->class_weight),
            FIXED_SHAPE);
    } else if (fault <= 4 && gradients != NULL) {
        corrupt_tensor(ONE_OF(sg_tensor *, &gradients->input, &gradients->weight, &gradients->bias),
                       OUTPUT);
    } else if (fault != 5 || !corrupt_label(problem)) {
        corrupt_option(problem);
    }
}
