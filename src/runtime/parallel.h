/* Parallel loops, on OpenMP's threads. */
#ifndef SG_RUNTIME_PARALLEL_H
#define SG_RUNTIME_PARALLEL_H

#include "runtime/call.h"
#include "runtime/openmp.h"

/* One task of a parallel loop: its iterations from `begin` up to `end`. */
typedef struct sg_task {
    int64_t begin;
    int64_t end;
    int thread; /* below call->threads; no two tasks that run at the same time share it */
} sg_task;

typedef void (*sg_loop_body)(const void *data, sg_task task);

/* Runs iterations 0 to count - 1 in tasks of `grain`, in kernel mode (see cpu.h), and waits for
 * them. It fails only if it is cancelled. Where threads cannot be started, it runs on fewer.
 *
 * Each thread starts on its own share of neighbouring tasks, whose data then stays in its cache,
 * and afterwards helps the others. So a result must not depend on which thread ran a task. */
sg_status sg_parallel_for(sg_call *call, int64_t count, int64_t grain, sg_loop_body body,
                          const void *data);

/* The task that is as far from the end of its thread's share as `task` is from the start. */
int64_t sg_mirror_in_share(int64_t task, int64_t tasks, int threads);

int sg_resolve_threads(int requested);

#endif
