/* A sum of matrix products, with an MLP's activation or its gradient in the epilogue. */
#ifndef SG_OPS_LAYERS_PRODUCT_H
#define SG_OPS_LAYERS_PRODUCT_H

#include "runtime/tensor.h"

/* A checked call. Each tensor but the product's is [rows, columns], or absent. */
typedef struct sg_product_job {
    sg_call *call;
    sg_product product;
    int terms;
    int64_t rows;
    int64_t columns;
    int activation; /* an sg_activation, or 0 for none */
    bool backward;  /* the product is the gradient of `hidden` */

    sg_tensor gate;
    sg_tensor up; /* forward writes the product here, and backward reads it */
    sg_tensor hidden;
    sg_tensor gate_gradient;
    sg_tensor up_gradient;
} sg_product_job;

sg_status sg_product_native(const sg_product_job *job);
sg_status sg_product_reference(const sg_product_job *job);

#endif
