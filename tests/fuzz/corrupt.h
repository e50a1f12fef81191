/* Changes that make a valid argument invalid. */
#ifndef SG_FUZZ_CORRUPT_H
#define SG_FUZZ_CORRUPT_H

#include <stdbool.h>

#include "suregrad.h"

/* What the call's other arguments say of a tensor. */
typedef enum role {
    ANY_SHAPE,
    FIXED_SHAPE,
    OUTPUT, /* a fixed shape, and an address for each element */
} role;

/* An absent tensor gets an unknown dtype. */
void corrupt_tensor(sg_tensor *tensor, role kind);

/* Moves `output` so that one of its elements meets one of `other`. Returns false if it cannot. */
bool make_overlap(sg_tensor *output, const sg_tensor *other);

/* Makes it another valid problem, to which earlier saved state does not belong. */
void change_problem(sg_problem *problem);

/* Changes every value. Returns false if there is none. */
bool change_values(const sg_tensor *tensor);

void corrupt_struct_size(size_t *size);
void corrupt_problem(sg_problem *problem, sg_gradients *gradients);

double choose_non_finite(void);

#endif
