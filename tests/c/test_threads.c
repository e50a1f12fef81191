/* Calls under limits on threads and address space, where OpenMP by itself would end the process.
 * Each case runs in a child, forked from a process that has never started a thread. */
#include <setjmp.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <omp.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "suregrad.h"

enum { THREADS = 12, CALLERS = 3, VALUES = 1 << 21, MIB = 1 << 20 };

#define REQUIRE(condition)                                                                         \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            (void)fprintf(stderr, "line %d: %s\n", __LINE__, #condition);                          \
            _exit(3);                                                                              \
        }                                                                                          \
    } while (0)

static float values[VALUES];
static double norm_on_one_thread;

/* The linker sends the library's own calls here, and not OpenMP's. */
static _Atomic int trials;
/* NOLINTBEGIN(bugprone-reserved-identifier, cert-dcl37-c, cert-dcl51-cpp) */
int __real_pthread_create(pthread_t *, const pthread_attr_t *, void *(*)(void *), void *);
int __wrap_pthread_create(pthread_t *thread, const pthread_attr_t *attributes,
                          void *(*body)(void *), void *argument) {
    trials++;
    return __real_pthread_create(thread, attributes, body, argument);
}
/* NOLINTEND(bugprone-reserved-identifier, cert-dcl37-c, cert-dcl51-cpp) */

static long read_status(const char *field) {
    FILE *file = fopen("/proc/self/status", "r");
    REQUIRE(file != NULL);
    long value = -1;
    for (char line[256]; value < 0 && fgets(line, sizeof line, file) != NULL;) {
        if (strncmp(line, field, strlen(field)) == 0) {
            value = strtol(line + strlen(field), NULL, 10);
        }
    }
    (void)fclose(file);
    REQUIRE(value >= 0);
    return value;
}

static double norm_on(int threads) {
    sg_context context = sg_context_default();
    context.threads = threads;
    const sg_tensor tensor = sg_vector(values, SG_FLOAT32, VALUES);
    sg_summary summary = sg_summary_default();
    REQUIRE(sg_scan(&tensor, NULL, &summary, &context) == SG_OK);
    return summary.norm;
}

static void call_on(int threads) {
    REQUIRE(norm_on(threads) == norm_on_one_thread);
}

static void set_limit(int resource, rlim_t value) {
    struct rlimit limit;
    REQUIRE(getrlimit(resource, &limit) == 0);
    limit.rlim_cur = value < limit.rlim_max ? value : limit.rlim_max;
    REQUIRE(setrlimit(resource, &limit) == 0);
}

/* The limit counts all of a user's threads, and does not hold for root. So root becomes a user who
 * has no others. Anyone else gets no room at all, since their other processes would race for it. */
static bool limit_threads(int threads) {
    const bool exact = geteuid() == 0 && setuid(50000 + (uid_t)getpid() % 10000) == 0;
    set_limit(RLIMIT_NPROC, exact ? (rlim_t)threads : 1);
    return exact;
}

static void in_child(void (*body)(int), int argument) {
    (void)fflush(NULL);
    const pid_t child = fork();
    assert_true(child >= 0);
    if (child == 0) {
        alarm(120);
        body(argument);
        _exit(0);
    }
    int status;
    assert_int_equal(waitpid(child, &status, 0), child);
    if (status != 0) {
        fail_msg("with %d, the process ended with status %d", argument, status);
    }
}

static void with_few_threads(int allowed) {
    const bool exact = limit_threads(allowed);
    call_on(THREADS);
    REQUIRE(!exact || read_status("Threads:") == allowed);
    call_on(2);
    call_on(THREADS);
    set_limit(RLIMIT_NPROC, RLIM_INFINITY);
    call_on(THREADS);
    REQUIRE(read_status("Threads:") >= THREADS);
}

static void a_limit_on_threads_gives_fewer_until_it_is_lifted(void **state) {
    (void)state;
    for (int allowed = 1; allowed <= THREADS; allowed++) {
        in_child(with_few_threads, allowed);
    }
}

static void with_little_address_space(int mebibytes) {
    set_limit(RLIMIT_AS, (rlim_t)read_status("VmSize:") * 1024 + (rlim_t)mebibytes * MIB);
    call_on(THREADS);
    call_on(3);
    call_on(THREADS);
}

static void a_limit_on_address_space_gives_fewer(void **state) {
    (void)state;
    for (int mebibytes = 1; mebibytes < 1200; mebibytes += 1 + mebibytes / 4) {
        in_child(with_little_address_space, mebibytes);
    }
}

static pthread_barrier_t all_ready;

static void *call_with_the_others(void *unused) {
    pthread_barrier_wait(&all_ready);
    call_on(THREADS);
    return unused;
}

static void with_several_callers(int allowed) {
    pthread_t callers[CALLERS];
    pthread_barrier_init(&all_ready, NULL, CALLERS + 1);
    for (int index = 0; index < CALLERS; index++) {
        REQUIRE(pthread_create(&callers[index], NULL, call_with_the_others, NULL) == 0);
    }
    limit_threads(allowed);
    pthread_barrier_wait(&all_ready);
    for (int index = 0; index < CALLERS; index++) {
        pthread_join(callers[index], NULL);
    }
}

static void callers_do_not_count_on_the_same_room(void **state) {
    (void)state;
    for (int allowed = CALLERS; allowed < CALLERS * THREADS; allowed += 2) {
        in_child(with_several_callers, allowed);
    }
}

static void from_a_parallel_region(int levels) {
    omp_set_max_active_levels(levels);
    call_on(CALLERS);
    limit_threads(THREADS);
#pragma omp parallel num_threads(CALLERS)
    for (int repeat = 0; repeat < 4; repeat++) {
        call_on(THREADS);
    }
}

static void nested_teams_keep_to_the_limit(void **state) {
    (void)state;
    in_child(from_a_parallel_region, 1);
    in_child(from_a_parallel_region, 2);
}

static void repeatedly(int calls) {
    call_on(THREADS);
    REQUIRE(trials == THREADS - 1 && read_status("Threads:") == THREADS);
    for (int call = 0; call < calls; call++) {
        call_on(call % 2 == 0 ? 1 : THREADS);
    }
    REQUIRE(trials == THREADS - 1);
}

static void only_the_first_call_tries_threads(void **state) {
    (void)state;
    in_child(repeatedly, 6);
}

int main(void) {
    for (int index = 0; index < VALUES; index++) {
        values[index] = 1.0F / (float)(1 + index % 97);
    }
    norm_on_one_thread = norm_on(1);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_limit_on_threads_gives_fewer_until_it_is_lifted),
        cmocka_unit_test(a_limit_on_address_space_gives_fewer),
        cmocka_unit_test(callers_do_not_count_on_the_same_room),
        cmocka_unit_test(nested_teams_keep_to_the_limit),
        cmocka_unit_test(only_the_first_call_tries_threads),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
