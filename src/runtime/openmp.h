/* The OpenMP runtime. A build has it in one of three ways:
 *
 * - Linked: the compiler's own, for the stand-alone library.
 * - Borrowed (SG_BORROW_OPENMP): the Python package links none, and is lent the one that torch has
 *   loaded. A second runtime would spin against torch's threads, or end the process as it starts.
 * - Not at all. */
#ifndef SG_RUNTIME_OPENMP_H
#define SG_RUNTIME_OPENMP_H

#include <stdbool.h>

#include "suregrad.h"

bool sg_has_openmp(void);

/* The rest may be called only if there is a runtime. */

int sg_openmp_default_threads(void);

/* Whether the runtime is LLVM's, or Intel's, which has the same source. */
bool sg_openmp_is_llvm(void);

typedef enum sg_nesting {
    SG_OUTERMOST,   /* the calling thread is in no parallel region */
    SG_NESTED,      /* it is in one, and may start a team inside it */
    SG_NESTED_ALONE /* it is in one, and gets no more threads */
} sg_nesting;

sg_nesting sg_openmp_nesting(void);

/* What each thread of a team runs. Thread 0 is the caller, and starts once the others exist. */
typedef void (*sg_team_body)(void *data, int thread);

/* Runs a team of at most `threads`, and waits for it. The runtime ends the process if it cannot
 * start one of them: see thread_room.h. */
void sg_openmp_run(int threads, sg_team_body body, void *data);

#if defined(SG_BORROW_OPENMP)
typedef void (*sg_function)(void);

/* Lends a runtime, before any other call. `find` gives the address of one of its functions, or
 * NULL. Returns 0 if some are missing, and calls then run on one thread. */
SG_API int sg_borrow_openmp(sg_function (*find)(const char *name));
#endif

#endif
