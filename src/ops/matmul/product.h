/* The product of two blocks that fit a core's cache, on one thread. */
#ifndef SG_OPS_MATMUL_PRODUCT_H
#define SG_OPS_MATMUL_PRODUCT_H

#include "kernels/kernels.h"

/* A: word k of row i is at data + i * row + k * step. */
typedef struct sg_left {
    const char *data;
    ptrdiff_t row;
    ptrdiff_t step;
} sg_left;

/* B: panels of sg_matmul.panel columns, `stride` bytes apart. */
typedef struct sg_panels {
    char *data;
    ptrdiff_t stride;
} sg_panels;

/* Memory that will be needed next: `rows` runs of `bytes` bytes. */
typedef struct sg_region {
    const char *data;
    ptrdiff_t stride;
    int64_t bytes;
    int64_t rows;
} sg_region;

enum { SG_REGIONS = 2 };

/* C (+)= row_scale * (A @ B), as in sg_micro_product. C is written in whole vectors. */
typedef struct sg_product {
    sg_left a;
    sg_panels b;
    float *c;
    ptrdiff_t c_row;
    ptrdiff_t c_vector;
    const float *row_scale;
    int rows;
    int columns;
    int steps;
    bool accumulate;
    /* Fetched into the cache a little at a time, behind the arithmetic. */
    sg_region ahead[SG_REGIONS];
} sg_product;

void sg_multiply(const sg_matmul *matmul, const sg_product *product);

#endif
