/* Scaled dot-product attention, which never holds more than a tile of the scores. */
#ifndef SG_OPS_LAYERS_ATTENTION_H
#define SG_OPS_LAYERS_ATTENTION_H

#include "runtime/tensor.h"

/* A checked call. */
typedef struct sg_attention_job {
    sg_call *call;
    sg_attention attention;
    int64_t batch;
    int64_t heads;
    int64_t group; /* the query heads that share a key head */
    int64_t queries;
    int64_t keys;
    int width;

    sg_tensor output;
    sg_tensor statistics;
    sg_tensor upstream; /* absent in forward */
    sg_attention_gradients gradients;
} sg_attention_job;

/* One head of a tensor [batch, heads, rows, columns], as a matrix. */
static inline sg_tensor sg_head_of(const sg_tensor *tensor, int64_t batch, int64_t head) {
    if (!sg_present(tensor)) {
        return *tensor;
    }
    return (sg_tensor){sg_address(tensor, batch * tensor->strides[0] + head * tensor->strides[1]),
                       tensor->dtype,
                       2,
                       {tensor->shape[2], tensor->shape[3]},
                       {tensor->strides[2], tensor->strides[3]}};
}

sg_status sg_attention_native(const sg_attention_job *job);
sg_status sg_attention_reference(const sg_attention_job *job);

#endif
