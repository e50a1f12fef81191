#include "runtime/parallel.h"

#if defined(_OPENMP)
#include <omp.h>
#endif

#include "base/sizes.h"
#include "runtime/cpu.h"

/* OpenMP aborts the process when it cannot start a thread, so absurd requests are cut down. */
enum { MOST_THREADS = 256 };

typedef struct loop {
    int64_t count;
    int64_t grain;
    sg_loop_body body;
    const void *data;
} loop;

static void run_task(sg_call *call, const loop *self, int64_t index, int thread) {
    /* Thread 0 is the caller's, and its callback runs in the caller's floating-point mode. */
    if (thread == 0 ? sg_poll_cancel(call) : SG_LOAD_RELAXED(&call->cancelled)) {
        return;
    }
    const int64_t begin = index * self->grain;
    const uint64_t mode = sg_enter_kernel_mode();
    self->body(self->data, (sg_task){begin, sg_min(begin + self->grain, self->count), thread});
    sg_leave_kernel_mode(mode);
}

#if defined(_OPENMP)
/* The next task of one thread's share, alone in its cache line. */
typedef struct cursor {
    _Alignas(SG_CACHE_LINE) volatile int64_t next;
} cursor;

static void run_shares(sg_call *call, const loop *self, int64_t tasks) {
    cursor cursors[MOST_THREADS];
    const int shares = call->threads;
    for (int share = 0; share < shares; share++) {
        cursors[share].next = tasks * share / shares;
    }
#pragma omp parallel num_threads(shares)
    {
        const int thread = omp_get_thread_num();
        for (int turn = 0; turn < shares; turn++) {
            const int share = (thread + turn) % shares;
            const int64_t end = tasks * (share + 1) / shares;
            while (SG_LOAD_RELAXED(&cursors[share].next) < end) {
                const int64_t index = SG_FETCH_INCREMENT(&cursors[share].next);
                if (index < end) {
                    run_task(call, self, index, thread);
                }
            }
        }
    }
}
#endif

sg_status sg_parallel_for(sg_call *call, int64_t count, int64_t grain, sg_loop_body body,
                          const void *data) {
    const loop self = {count, grain, body, data};
    const int64_t tasks = sg_ceil_div(count, grain);
    int64_t index = 0;
#if defined(_OPENMP)
    /* A single thread does not enter OpenMP, whose pool does not survive into a forked worker. */
    if (call->threads > 1 && tasks > 1) {
        run_shares(call, &self, tasks);
        index = tasks;
    }
#endif
    for (; index < tasks; index++) {
        run_task(call, &self, index, 0);
    }
    return call->cancelled ? SG_ERROR_CANCELLED : SG_OK;
}

int64_t sg_mirror_in_share(int64_t task, int64_t tasks, int threads) {
    const int64_t share = ((task + 1) * threads - 1) / tasks;
    return tasks * share / threads + tasks * (share + 1) / threads - 1 - task;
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
