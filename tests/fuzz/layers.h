/* What is checked of every call of a layer. */
#ifndef SG_FUZZ_LAYERS_H
#define SG_FUZZ_LAYERS_H

#include "calls.h"
#include "tensors.h"

enum { MOST_INPUTS = 12, MOST_OUTPUTS = 3 };

typedef struct layer_output {
    const char *name;
    sg_tensor *tensor; /* it may be absent */
    double terms;      /* the size of the terms that make up one element */
} layer_output;

/* The pointers lead into `arguments`. Each list ends at its first NULL, or when it is full. */
typedef struct layer {
    library_function function;
    void *arguments;
    size_t *struct_size;
    sg_tensor *inputs[MOST_INPUTS];
    layer_output outputs[MOST_OUTPUTS];
    int64_t precision; /* of what the native backend reads in the place of exact values */
    void (*corrupt_option)(void *arguments);
} layer;

/* Usually `dtype`, and now and then another. */
sg_dtype mostly(sg_dtype dtype);

/* Either the call agrees with the reference, or with one argument corrupted it is refused. `inputs`
 * is the number of buffers that were made before the outputs. */
void check_layer(const layer *self, int inputs);

#endif
