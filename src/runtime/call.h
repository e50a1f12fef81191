/* One call into the library: its context with the defaults filled in, and how it fails. */
#ifndef SG_RUNTIME_CALL_H
#define SG_RUNTIME_CALL_H

#include <stdbool.h>

#include "base/compiler.h"
#include "kernels/kernels.h"
#include "runtime/overlap.h"
#include "suregrad.h"

typedef struct sg_call {
    sg_context context; /* a copy; sg_call_end hands the results back */
    sg_context *caller;
    const sg_kernels *kernels;
    int threads;
    bool short_of_threads; /* fewer could be started, and the call does not try again */
    volatile int cancelled;
    double next_poll;
    sg_buffers buffers; /* the arguments that have been checked so far */
} sg_call;

#define SG_TRY(expression)                                                                         \
    do {                                                                                           \
        const sg_status sg_try_status = (expression);                                              \
        if (sg_try_status != SG_OK) {                                                              \
            return sg_try_status;                                                                  \
        }                                                                                          \
    } while (0)

/* Records a message and evaluates to the status. */
#define SG_FAIL(call, status, ...) (sg_set_message(call, __VA_ARGS__), (status))

void sg_set_message(sg_call *call, const char *format, ...) SG_PRINTF(2, 3);

/* Every sg_call_begin is followed by sg_call_end, whatever it returned. */
sg_status sg_call_begin(sg_call *call, sg_context *context);
sg_status sg_call_end(sg_call *call, sg_status status);

/* Sets call->kernels to the set that context.isa or SUREGRAD_ISA names, or else to the best. */
sg_status sg_select_kernels(sg_call *call);

/* Copies a caller's struct that starts with struct_size. Fields beyond `size` must be zero. */
sg_status sg_read_struct(sg_call *call, const char *name, const void *from, void *to, size_t size);

/* The same for a struct that has grown since a release had it `least` bytes long. The fields that
 * the caller's lacks become zeros. Of a size in between, only `least` bytes are known. */
sg_status sg_read_grown_struct(sg_call *call, const char *name, const void *from, void *to,
                               size_t least, size_t size);

/* Asks the caller's cancel function if it is due. Only the calling thread may poll. */
bool sg_poll_cancel(sg_call *call);

/* Seconds on a steady clock. */
double sg_now(void);

#endif
