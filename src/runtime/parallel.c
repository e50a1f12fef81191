#include "runtime/parallel.h"

#if defined(_OPENMP)
#include <omp.h>
#endif

#include "runtime/cpu.h"
#include "runtime/sizes.h"

/* OpenMP aborts the process when it cannot start a thread, so absurd requests are cut down. */
enum { MOST_THREADS = 256 };

static void run_task(sg_call *call, sg_task task, const void *data, int64_t index, int thread) {
    /* Thread 0 is the caller's, and its callback runs in the caller's floating-point mode. */
    if (thread == 0 ? sg_poll_cancel(call) : SG_LOAD_RELAXED(&call->cancelled)) {
        return;
    }
    const uint64_t mode = sg_enter_kernel_mode();
    task(data, index, thread);
    sg_leave_kernel_mode(mode);
}

#if defined(_OPENMP)
/* The next task of one thread's range, alone in its cache line. */
typedef struct cursor {
    _Alignas(SG_CACHE_LINE) volatile int64_t next;
} cursor;

static void run_ranges(sg_call *call, int64_t count, sg_task task, const void *data) {
    cursor cursors[MOST_THREADS];
    const int ranges = call->threads;
    for (int range = 0; range < ranges; range++) {
        cursors[range].next = count * range / ranges;
    }
#pragma omp parallel num_threads(ranges)
    {
        const int thread = omp_get_thread_num();
        for (int turn = 0; turn < ranges; turn++) {
            const int range = (thread + turn) % ranges;
            const int64_t end = count * (range + 1) / ranges;
            while (SG_LOAD_RELAXED(&cursors[range].next) < end) {
                const int64_t index = SG_FETCH_INCREMENT(&cursors[range].next);
                if (index < end) {
                    run_task(call, task, data, index, thread);
                }
            }
        }
    }
}
#endif

sg_status sg_parallel_for(sg_call *call, int64_t count, sg_task task, const void *data) {
    int64_t index = 0;
#if defined(_OPENMP)
    /* One thread stays clear of OpenMP, whose pool does not survive into a forked worker. */
    if (call->threads > 1 && count > 1) {
        run_ranges(call, count, task, data);
        index = count;
    }
#endif
    for (; index < count; index++) {
        run_task(call, task, data, index, 0);
    }
    return call->cancelled ? SG_ERROR_CANCELLED : SG_OK;
}

int sg_resolve_threads(int requested) {
#if defined(_OPENMP)
    return (int)sg_min(requested > 0 ? requested : omp_get_max_threads(), MOST_THREADS);
#else
    (void)requested;
    return 1;
#endif
}

bool sg_has_openmp(void) {
#if defined(_OPENMP)
    return true;
#else
    return false;
#endif
}
