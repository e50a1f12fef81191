/* What follows a task's sums: the scale, the bias, and an activation or its gradient. */
#ifndef SG_OPS_LAYERS_PRODUCT_EPILOGUE_H
#define SG_OPS_LAYERS_PRODUCT_EPILOGUE_H

#include "ops/layers/product.h"
#include "ops/matmul/matmul.h"

/* The job's tensors, from one block's first row and column on. */
typedef struct sg_product_epilogue {
    const sg_product_job *job;
    sg_rows bias;
    sg_rows gate;
    sg_rows up;
    sg_rows hidden;
    sg_rows gate_gradient;
    sg_rows up_gradient;
} sg_product_epilogue;

sg_product_epilogue sg_product_epilogue_of(const sg_product_job *job, sg_rect block);

/* The driver's two callbacks, whose `data` is that struct. */
void sg_finish_product(const void *data, const sg_matmul_task *task);
void sg_product_regions(const void *data, const sg_matmul_task *task, sg_region *regions);

#endif
