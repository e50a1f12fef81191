#include "runtime/call.h"

#include <stdarg.h>
#include <stdio.h>
#include <time.h>

#if defined(_WIN32)
#include <windows.h>
#endif

#include "runtime/parallel.h"

/* Often enough for Ctrl-C, and seldom enough for a callback that has to take a lock. */
static const double POLL_SECONDS = 0.05;

enum { LARGEST_STRUCT = 1 << 16 };

const char *sg_version(void) {
    return SG_VERSION;
}

const char *sg_status_string(sg_status status) {
    switch (status) {
    case SG_OK:
        return "success";
    case SG_ERROR_VALUE:
        return "invalid argument";
    case SG_ERROR_DTYPE:
        return "invalid dtype";
    case SG_ERROR_LABEL:
        return "label out of range";
    case SG_ERROR_BUDGET:
        return "memory budget too small";
    case SG_ERROR_MEMORY:
        return "out of memory";
    case SG_ERROR_OVERFLOW:
        return "size overflow";
    case SG_ERROR_ISA:
        return "kernel set not available";
    case SG_ERROR_CANCELLED:
        return "cancelled";
    }
    return "unknown status";
}

void sg_set_message(sg_call *call, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(call->context.message, sizeof call->context.message, format, arguments);
    va_end(arguments);
}

sg_status sg_read_struct(sg_call *call, const char *name, const void *from, void *to, size_t size) {
    return sg_read_grown_struct(call, name, from, to, size, size);
}

sg_status sg_read_grown_struct(sg_call *call, const char *name, const void *from, void *to,
                               size_t least, size_t size) {
    if (from == NULL) {
        return SG_FAIL(call, SG_ERROR_VALUE, "%s is NULL. Start it from sg_%s_default().", name,
                       name);
    }
    size_t given;
    memcpy(&given, from, sizeof given);
    if (given < least || (given < size && given % sizeof given != 0) || given > LARGEST_STRUCT) {
        return SG_FAIL(call, SG_ERROR_VALUE,
                       "%s.struct_size is %llu, which is not valid. Start it from sg_%s_default().",
                       name, (unsigned long long)given, name);
    }
    const size_t known = given < size ? least : size;
    for (size_t index = known; index < given; index++) {
        if (((const char *)from)[index] != 0) {
            return SG_FAIL(call, SG_ERROR_VALUE,
                           "%s sets a field that suregrad %s does not have. Upgrade the library.",
                           name, SG_VERSION);
        }
    }
    memset(to, 0, size);
    memcpy(to, from, known);
    return SG_OK;
}

sg_status sg_call_begin(sg_call *call, sg_context *context) {
    memset(call, 0, sizeof *call);
    call->context = sg_context_default();
    if (context != NULL) {
        const size_t least = offsetof(sg_context, check_values);
        const size_t given = context->struct_size;
        call->caller = given >= least ? context : NULL;
        SG_TRY(sg_read_grown_struct(call, "context", context, &call->context, least,
                                    sizeof call->context));
        call->context.check_values |= given < sizeof *context;
    }
    sg_context *own = &call->context;
    own->workspace_needed = 0;
    own->least_budget = 0;
    own->saved_unused = 0;
    own->message[0] = '\0';
    if (own->backend != SG_BACKEND_NATIVE && own->backend != SG_BACKEND_REFERENCE) {
        return SG_FAIL(call, SG_ERROR_VALUE, "context.backend is %d, which is no sg_backend.",
                       (int)own->backend);
    }
    if (own->threads < 0) {
        return SG_FAIL(call, SG_ERROR_VALUE, "context.threads is %d. Pass 0 for the default.",
                       (int)own->threads);
    }
    call->threads = sg_resolve_threads(own->threads);
    call->next_poll = own->cancel != NULL ? sg_now() + POLL_SECONDS : 0.0;
    return sg_select_kernels(call);
}

sg_status sg_call_end(sg_call *call, sg_status status) {
    if (status == SG_ERROR_CANCELLED) {
        sg_set_message(call, "The call was cancelled. Its outputs hold nothing of use.");
    }
    if (call->caller != NULL) {
        call->caller->workspace_needed = call->context.workspace_needed;
        call->caller->least_budget = call->context.least_budget;
        memcpy(call->caller->message, call->context.message, sizeof call->context.message);
        if (call->caller->struct_size >= sizeof *call->caller) {
            call->caller->saved_unused = call->context.saved_unused;
        }
    }
    return status;
}

bool sg_poll_cancel(sg_call *call) {
    if (call->context.cancel != NULL && !call->cancelled && sg_now() >= call->next_poll) {
        SG_STORE_RELAXED(&call->cancelled, call->context.cancel(call->context.cancel_data) != 0);
        call->next_poll = sg_now() + POLL_SECONDS;
    }
    return call->cancelled;
}

double sg_now(void) {
#if defined(_WIN32)
    LARGE_INTEGER ticks;
    LARGE_INTEGER frequency;
    QueryPerformanceCounter(&ticks);
    QueryPerformanceFrequency(&frequency);
    return (double)ticks.QuadPart / (double)frequency.QuadPart;
#else
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
#endif
}
