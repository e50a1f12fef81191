/* Threads. This is the only place that knows of OpenMP. */
#ifndef SG_RUNTIME_PARALLEL_H
#define SG_RUNTIME_PARALLEL_H

#include "runtime/call.h"

/* `thread` is below call->threads, and no two running tasks share it. Each thread starts on a range
 * of neighbouring tasks, whose data then stays in its cache, and afterwards helps the others. Who
 * runs what therefore varies, and a result must depend on `task` alone. */
typedef void (*sg_task)(const void *data, int64_t task, int thread);

/* Runs tasks 0 to count - 1 in kernel mode (see cpu.h), and waits for them. The only failure is
 * SG_ERROR_CANCELLED. */
sg_status sg_parallel_for(sg_call *call, int64_t count, sg_task task, const void *data);

int sg_resolve_threads(int requested);
bool sg_has_openmp(void);

#endif
