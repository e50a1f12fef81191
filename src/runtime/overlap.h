/* The memory that a call reads and writes, and whether its outputs overlap any of it. */
#ifndef SG_RUNTIME_OVERLAP_H
#define SG_RUNTIME_OVERLAP_H

#include <stdbool.h>

#include "suregrad.h"

/* More than the arguments of any function. */
enum { SG_MOST_BUFFERS = 40 };

typedef struct sg_buffer {
    const char *owner; /* NULL, or what comes before the name in a message */
    const char *name;
    sg_tensor layout; /* its dtype is not used */
    int64_t element_bytes;
    bool written;
} sg_buffer;

typedef struct sg_buffers {
    sg_buffer each[SG_MOST_BUFFERS];
    int count;
    const char *owner; /* for the buffers that are added next */
} sg_buffers;

/* Adds an input, whose layout has been checked. */
void sg_add_tensor(sg_buffers *buffers, const char *name, const sg_tensor *tensor,
                   int64_t element_bytes);

/* Turns the input that was last added under this name into an output. */
void sg_mark_written(sg_buffers *buffers, const char *name);

/* Each adds `count` elements of `size` bytes, unless `data` is NULL. */
void sg_add_input(sg_buffers *buffers, const char *name, const void *data, int64_t count,
                  int64_t size);
void sg_add_output(sg_buffers *buffers, const char *name, const void *data, int64_t count,
                   int64_t size);

/* Whether two buffers have a byte in common. Views that only interleave have none. Strides can be
 * contrived to make that a hard problem, so after some milliseconds the answer is no. */
bool sg_share_memory(const sg_buffer *first, const sg_buffer *second);

#endif
