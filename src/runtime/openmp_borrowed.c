/* An OpenMP runtime that is lent at run time, so that the compiler needs none.
 *
 * It is entered through the functions that compilers turn `#pragma omp parallel` into, which
 * runtimes keep stable for the programs already compiled: GOMP_parallel for GCC, and
 * __kmpc_fork_call for Clang and Intel. On Windows the runtimes of those two have only the latter.
 */
#define SG_BORROW_OPENMP
#include "runtime/openmp.h"

/* LLVM's ident_t: where in the source a region is. */
typedef struct location {
    int32_t reserved_1, flags, reserved_2, reserved_3;
    const char *source;
} location;

typedef struct team {
    sg_team_body body;
    void *data;
} team;

typedef int (*query)(void);
typedef void (*gnu_parallel)(void (*body)(void *), void *data, unsigned threads, unsigned flags);
typedef int32_t (*llvm_thread_id)(location *);
typedef void (*llvm_push_threads)(location *, int32_t thread_id, int32_t threads);
typedef void (*llvm_body)(int32_t *thread_id, int32_t *thread, void *argument);
typedef void (*llvm_fork)(location *, int32_t argument_count, llvm_body body, ...);

static struct {
    bool complete;
    query thread_number, default_threads, in_parallel;
    gnu_parallel parallel;
    llvm_thread_id thread_id;
    llvm_push_threads push_threads;
    llvm_fork fork;
} runtime;

int sg_borrow_openmp(sg_function (*find)(const char *name)) {
    runtime.thread_number = (query)find("omp_get_thread_num");
    runtime.default_threads = (query)find("omp_get_max_threads");
    runtime.in_parallel = (query)find("omp_in_parallel");
    runtime.parallel = (gnu_parallel)find("GOMP_parallel");
    runtime.thread_id = (llvm_thread_id)find("__kmpc_global_thread_num");
    runtime.push_threads = (llvm_push_threads)find("__kmpc_push_num_threads");
    runtime.fork = (llvm_fork)find("__kmpc_fork_call");
    runtime.complete = runtime.thread_number != NULL && runtime.default_threads != NULL &&
                       runtime.in_parallel != NULL &&
                       (runtime.parallel != NULL || sg_openmp_is_llvm());
    return runtime.complete;
}

bool sg_has_openmp(void) {
    return runtime.complete;
}

int sg_openmp_default_threads(void) {
    return runtime.default_threads();
}

bool sg_openmp_is_llvm(void) {
    return runtime.thread_id != NULL && runtime.push_threads != NULL && runtime.fork != NULL;
}

/* torch does not nest its own loops either. */
sg_nesting sg_openmp_nesting(void) {
    return runtime.in_parallel() ? SG_NESTED_ALONE : SG_OUTERMOST;
}

static void run_member(void *argument) {
    const team *self = argument;
    self->body(self->data, runtime.thread_number());
}

static void run_llvm_member(int32_t *thread_id, int32_t *thread, void *argument) {
    (void)thread_id;
    (void)thread;
    run_member(argument);
}

void sg_openmp_run(int threads, sg_team_body body, void *data) {
    team self = {body, data};
    /* GCC's entry comes first: where two runtimes are loaded, it is the one that torch calls. */
    if (runtime.parallel != NULL) {
        runtime.parallel(run_member, &self, (unsigned)threads, 0);
        return;
    }
    enum { C_STYLE_CALL = 2 }; /* KMP_IDENT_KMPC */
    static location here = {.flags = C_STYLE_CALL, .source = ";suregrad;sg_openmp_run;0;0;;"};
    runtime.push_threads(&here, runtime.thread_id(&here), threads);
    runtime.fork(&here, 1, run_llvm_member, &self);
}
