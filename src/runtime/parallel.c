#include "runtime/parallel.h"

#include "base/sizes.h"
#include "runtime/cpu.h"
#include "runtime/thread_room.h"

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

/* The next task of one thread's share, alone in its cache line. */
typedef struct cursor {
    _Alignas(SG_CACHE_LINE) volatile int64_t next;
} cursor;

/* A loop in call->threads shares. A team of fewer threads still runs them all. */
typedef struct shared_loop {
    sg_call *call;
    const loop *loop;
    int64_t tasks;
    cursor *cursors;
    bool holds_room; /* the caller has locked the room for threads */
} shared_loop;

static void run_shares(void *data, int thread) {
    const shared_loop *self = data;
    if (thread == 0 && self->holds_room) {
        sg_unlock_thread_room();
    }
    const int shares = self->call->threads;
    for (int turn = 0; turn < shares; turn++) {
        const int share = (thread + turn) % shares;
        const int64_t end = self->tasks * (share + 1) / shares;
        while (SG_LOAD_RELAXED(&self->cursors[share].next) < end) {
            const int64_t index = SG_FETCH_INCREMENT(&self->cursors[share].next);
            if (index < end) {
                run_task(self->call, self->loop, index, thread);
            }
        }
    }
}

/* The size of the team: call->threads, or as many as the system has room for. It leaves the room
 * locked if the team is not the one that OpenMP has waiting. */
static int choose_team(sg_call *call, bool *holds_room) {
    const sg_nesting nesting = sg_openmp_nesting();
    if (nesting == SG_NESTED_ALONE) {
        return 1;
    }
    /* GCC's runtime starts a nested team anew each time. */
    const int last = sg_last_team();
    const int waiting = nesting == SG_OUTERMOST ? last : 1;
    if (waiting == call->threads || (call->short_of_threads && waiting < call->threads)) {
        return waiting;
    }
    sg_lock_thread_room();
    *holds_room = true;
    const int more = sg_count_startable_threads((int)sg_max(call->threads - waiting, 0));
    const int team = more < 0 && waiting > call->threads
                         ? 1
                         : (int)sg_min(waiting + sg_max(more, 0), call->threads);
    call->short_of_threads = team < call->threads;
    if (nesting == SG_OUTERMOST && team > 1) {
        sg_set_last_team(team);
    }
    return team;
}

static void run_team(sg_call *call, const loop *self, int64_t tasks) {
    cursor cursors[SG_MOST_THREADS];
    for (int share = 0; share < call->threads; share++) {
        cursors[share].next = tasks * share / call->threads;
    }
    shared_loop shared = {call, self, tasks, cursors, false};
    const int team = choose_team(call, &shared.holds_room);
    if (team > 1) {
        sg_openmp_run(team, run_shares, &shared);
    } else {
        run_shares(&shared, 0);
    }
}

sg_status sg_parallel_for(sg_call *call, int64_t count, int64_t grain, sg_loop_body body,
                          const void *data) {
    const loop self = {count, grain, body, data};
    const int64_t tasks = sg_ceil_div(count, grain);
    /* A single thread does not enter OpenMP, whose pool does not survive into a forked worker. */
    if (call->threads > 1 && tasks > 1) {
        run_team(call, &self, tasks);
    } else {
        for (int64_t index = 0; index < tasks; index++) {
            run_task(call, &self, index, 0);
        }
    }
    return call->cancelled ? SG_ERROR_CANCELLED : SG_OK;
}

int64_t sg_mirror_in_share(int64_t task, int64_t tasks, int threads) {
    const int64_t share = ((task + 1) * threads - 1) / tasks;
    return tasks * share / threads + tasks * (share + 1) / threads - 1 - task;
}

int sg_resolve_threads(int requested) {
    if (!sg_has_openmp()) {
        return 1;
    }
    return (int)sg_min(requested > 0 ? requested : sg_openmp_default_threads(), SG_MOST_THREADS);
}
