#include "runtime/thread_room.h"

#include <ctype.h>
#include <stdlib.h>

#if defined(_WIN32)
#include <windows.h>
#else
#include <pthread.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>
#endif
#if defined(__linux__)
#include <sys/syscall.h>
#endif

#include "base/sizes.h"
#include "runtime/call.h"
#include "runtime/openmp.h"

/* Memory that the threads must leave free, for the runtime's bookkeeping and for the caller. */
static const size_t SPARE_BYTES = (size_t)16 << 20;

/* The bytes in a variable of OMP_STACKSIZE's format, such as "64M". 0 if there are none. */
static int64_t bytes_in_variable(const char *name) {
    const char *text = getenv(name);
    if (text == NULL) {
        return 0;
    }
    char *unit;
    const int64_t number = sg_max(strtoll(text, &unit, 10), 0);
    while (isspace((unsigned char)*unit)) {
        unit++;
    }
    static const char UNITS[] = "bkmg";
    const char *found = strchr(UNITS, *unit != '\0' ? tolower((unsigned char)*unit) : 'k');
    return found != NULL ? sg_mul(number, (int64_t)1 << (10 * (found - UNITS))) : 0;
}

/* The address space of one of the runtime's threads. Where runtimes differ, the most. */
static size_t bytes_per_thread(size_t usual_stack) {
    static const char *const OTHERS[] = {"OMP_STACKSIZE_ALL", "GOMP_STACKSIZE", "KMP_STACKSIZE"};
    int64_t bytes = bytes_in_variable("OMP_STACKSIZE");
    /* Runtimes ignore a size that is too small for a stack. */
    bytes = bytes >= SG_MIB / 8 ? bytes : (int64_t)usual_stack;
    for (size_t index = 0; index < sizeof OTHERS / sizeof *OTHERS; index++) {
        bytes = sg_max(bytes, bytes_in_variable(OTHERS[index]));
    }
#if defined(__GLIBC__)
    /* LLVM's threads call malloc as they start, and glibc reserves this much for each heap. */
    struct rlimit limit;
    if (sg_openmp_is_llvm() && getrlimit(RLIMIT_AS, &limit) == 0 &&
        limit.rlim_cur != RLIM_INFINITY) {
        bytes = sg_add(bytes, 128 * SG_MIB);
    }
#endif
    return (size_t)bytes;
}

/* The last team is kept under a key, because the first use of a _Thread_local variable in a loaded
 * library allocates, and aborts if it cannot. Without a key, every team is counted anew. */
#if defined(_WIN32)

static SRWLOCK room_lock = SRWLOCK_INIT;
static SRWLOCK gate = SRWLOCK_INIT;
static INIT_ONCE once = INIT_ONCE_STATIC_INIT;
static DWORD team_key = TLS_OUT_OF_INDEXES;

static BOOL CALLBACK make_key(INIT_ONCE *state, void *parameter, void **context) {
    (void)state;
    (void)parameter;
    (void)context;
    team_key = TlsAlloc();
    return TRUE;
}

int sg_last_team(void) {
    InitOnceExecuteOnce(&once, make_key, NULL, NULL);
    return team_key != TLS_OUT_OF_INDEXES ? 1 + (int)(intptr_t)TlsGetValue(team_key) : 1;
}

void sg_set_last_team(int threads) {
    if (team_key != TLS_OUT_OF_INDEXES) {
        TlsSetValue(team_key, (void *)(intptr_t)(threads - 1));
    }
}

void sg_lock_thread_room(void) {
    AcquireSRWLockExclusive(&room_lock);
}

void sg_unlock_thread_room(void) {
    ReleaseSRWLockExclusive(&room_lock);
}

static DWORD WINAPI wait_at_gate(void *unused) {
    (void)unused;
    AcquireSRWLockShared(&gate);
    ReleaseSRWLockShared(&gate);
    return 0;
}

int sg_count_startable_threads(int wanted) {
    void *spare = VirtualAlloc(NULL, SPARE_BYTES, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
    if (spare == NULL) {
        return -1;
    }
    HANDLE threads[SG_MOST_THREADS];
    const size_t stack = bytes_per_thread(4 * SG_MIB);
    int started = 0;
    AcquireSRWLockExclusive(&gate);
    for (; started < wanted; started++) {
        threads[started] =
            CreateThread(NULL, stack, wait_at_gate, NULL, STACK_SIZE_PARAM_IS_A_RESERVATION, NULL);
        if (threads[started] == NULL) {
            break;
        }
    }
    ReleaseSRWLockExclusive(&gate);
    for (int index = 0; index < started; index++) {
        WaitForSingleObject(threads[index], INFINITE);
        CloseHandle(threads[index]);
    }
    VirtualFree(spare, 0, MEM_RELEASE);
    return started;
}

#else

static pthread_mutex_t room_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_mutex_t gate = PTHREAD_MUTEX_INITIALIZER;
static pthread_once_t once = PTHREAD_ONCE_INIT;
static pthread_key_t team_key;
static bool has_key;

void sg_lock_thread_room(void) {
    pthread_mutex_lock(&room_lock);
}

void sg_unlock_thread_room(void) {
    pthread_mutex_unlock(&room_lock);
}

static void set_up(void) {
    has_key = pthread_key_create(&team_key, NULL) == 0;
    /* A forked child must not inherit the lock from a thread that it does not have. */
    pthread_atfork(sg_lock_thread_room, sg_unlock_thread_room, sg_unlock_thread_room);
}

int sg_last_team(void) {
    pthread_once(&once, set_up);
    return has_key ? 1 + (int)(intptr_t)pthread_getspecific(team_key) : 1;
}

void sg_set_last_team(int threads) {
    if (has_key) {
        /* NOLINTNEXTLINE(performance-no-int-to-ptr): a key holds only pointers */
        pthread_setspecific(team_key, (void *)(intptr_t)(threads - 1));
    }
}

typedef struct trial_thread {
    pthread_t handle;
    long id; /* Linux's */
} trial_thread;

static void *wait_at_gate(void *argument) {
    trial_thread *self = argument;
#if defined(__linux__)
    self->id = syscall(SYS_gettid);
#else
    self->id = 0;
#endif
    pthread_mutex_lock(&gate);
    pthread_mutex_unlock(&gate);
    return NULL;
}

/* Whether the thread has given its room back. Linux counts it against the limit on processes for a
 * moment after the join, and signal 0 finds it for as long. */
static bool has_ended(const trial_thread *thread, double deadline) {
    pthread_join(thread->handle, NULL);
#if defined(__linux__)
    while (syscall(SYS_tgkill, (long)getpid(), thread->id, 0L) == 0) {
        if (sg_now() > deadline) {
            return false;
        }
        sched_yield();
    }
#else
    (void)deadline;
#endif
    return true;
}

static int try_threads(int wanted, const pthread_attr_t *attributes) {
    trial_thread threads[SG_MOST_THREADS];
    int started = 0;
    pthread_mutex_lock(&gate);
    while (started < wanted && pthread_create(&threads[started].handle, attributes, wait_at_gate,
                                              &threads[started]) == 0) {
        started++;
    }
    pthread_mutex_unlock(&gate);
    const double deadline = sg_now() + 1.0;
    int ended = 0;
    for (int index = 0; index < started; index++) {
        ended += has_ended(&threads[index], deadline);
    }
    return ended;
}

int sg_count_startable_threads(int wanted) {
    void *spare = mmap(NULL, SPARE_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
    if (spare == MAP_FAILED) {
        return -1;
    }
    int count = 0;
    pthread_attr_t attributes;
    if (pthread_attr_init(&attributes) == 0) {
        size_t usual_stack = 0;
        pthread_attr_getstacksize(&attributes, &usual_stack);
        /* A size that is refused leaves the usual one. */
        pthread_attr_setstacksize(&attributes, bytes_per_thread(usual_stack));
        count = try_threads(wanted, &attributes);
        pthread_attr_destroy(&attributes);
    }
    munmap(spare, SPARE_BYTES);
    return count;
}

#endif
