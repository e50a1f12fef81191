/* Tensors with chosen strides, and their elements, which are counted in row-major order. */
#ifndef SG_FUZZ_TENSORS_H
#define SG_FUZZ_TENSORS_H

#include <stdbool.h>

#include "suregrad.h"

typedef struct shape {
    int32_t ndim;
    int64_t sizes[SG_MAX_DIMS];
} shape;

shape shape_of(const sg_tensor *tensor);

/* `count` elements, split over at most `most_dims` dimensions. */
shape choose_shape(int64_t count, int32_t most_dims);

/* One of the three that the native backend takes. */
sg_dtype choose_dtype(void);

/* All NaN, as are the gaps between its elements. Only an input may have strides of 0. */
sg_tensor new_tensor(sg_dtype dtype, shape size, bool input);
sg_tensor random_tensor(sg_dtype dtype, shape size, double low, double high);

/* Its dtype is SG_NONE, and its other fields may hold anything. */
sg_tensor absent_tensor(void);

/* An output like `of`, which may be absent, in the same dtype or in float32. */
sg_tensor new_output(const sg_tensor *of, bool wanted, bool float32);

int64_t element_size(int32_t dtype);
int64_t element_count(const sg_tensor *tensor);
bool shares_addresses(const sg_tensor *tensor);
void *element_at(const sg_tensor *tensor, int64_t position);
double get_element(const sg_tensor *tensor, int64_t position);

/* Rounds towards 0. */
void set_element(const sg_tensor *tensor, int64_t position, double value);

#endif
