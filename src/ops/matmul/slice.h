/* One slice of a product, which fits a core's cache: the loops around the microkernel, which BLIS
 * calls the macrokernel. The driver uses this, and so does attention, whose products each fit one
 * slice. */
#ifndef SG_OPS_MATMUL_SLICE_H
#define SG_OPS_MATMUL_SLICE_H

#include "ops/matmul/pack.h"

/* The fields mean what those of sg_microtile do, but for any number of rows and columns. */
typedef struct sg_slice {
    sg_panels a; /* [rows, steps] words, in one panel */
    sg_panels b; /* [steps, columns] words */
    float *c;
    ptrdiff_t c_row;
    ptrdiff_t c_vector;
    const float *row_scale;
    int rows;
    int columns;
    int steps;
    bool accumulate;
    sg_region ahead[SG_REGIONS]; /* to prefetch meanwhile, in this order; no row is empty */
} sg_slice;

void sg_multiply_slice(const sg_microkernel *microkernel, const sg_slice *slice);

#endif
