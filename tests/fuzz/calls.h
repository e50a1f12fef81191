/* Makes a call in a chosen context, and holds it to what suregrad.h promises of every call. */
#ifndef SG_FUZZ_CALLS_H
#define SG_FUZZ_CALLS_H

#include <stdbool.h>

#include "suregrad.h"

typedef sg_status (*library_function)(void *arguments, sg_context *context);

/* One of the library's functions with all its arguments but the context. */
typedef struct call {
    library_function function;
    void *arguments;
    int inputs; /* how many buffers, counted from the first, it must never write */
} call;

/* Any kernel set and number of threads. */
sg_context choose_context(sg_backend backend);

/* It must succeed, with any budget from the least on, and with its own workspace or the caller's.
 */
void expect_success(call valid, sg_backend backend);

/* As expect_success, for a forward. What it saves must not depend on what `saved` held before. */
void expect_all_written(call forward, sg_backend backend, void *saved, int64_t size);

/* It must leave the same bits in every buffer on one thread and on several. */
void expect_no_trace_of_threads(call valid);

/* It must give a status and a message, and write nothing. */
void expect_refusal(call invalid, sg_context context);

/* Makes a valid call fail through its context alone. */
void expect_refusal_of_context(call valid);

#endif
