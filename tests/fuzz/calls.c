#include "calls.h"

#include "buffers.h"
#include "choices.h"
#include "expect.h"

static int never_cancel(void *data) {
    (void)data;
    return 0;
}

sg_context choose_context(sg_backend backend) {
    int32_t sets = 1;
    while (sg_available_isa(sets) != NULL) {
        sets++;
    }
    sg_context context = sg_context_default();
    context.backend = (int32_t)backend;
    context.isa = sg_available_isa(one_in(3) ? 0 : (int32_t)choose(sets));
    context.threads = ONE_OF(int32_t, 1, 1, 1, 2, 3, 7);
    context.cancel = one_in(2) ? never_cancel : NULL;
    return context;
}

static void run(call valid, sg_context *context) {
    const sg_status status = valid.function(valid.arguments, context);
    EXPECT(status == SG_OK && context->message[0] == '\0', "A valid call gave \"%s\": %s",
           sg_status_string(status), context->message);
}

static void dry_run(call valid, sg_context *context) {
    context->dry_run = 1;
    run(valid, context);
    context->dry_run = 0;
}

/* Returns the context that it ran in. */
static sg_context succeed(call valid, sg_backend backend) {
    sg_context context = choose_context(backend);
    const uint64_t everything = hash_buffers(buffer_count());
    dry_run(valid, &context);
    const int64_t least = context.least_budget;
    context.memory_budget = ONE_OF(int64_t, least, least + choose(8 * least + 1),
                                   least << choose(8), SG_DEFAULT_MEMORY_BUDGET, INT64_MAX);
    dry_run(valid, &context);
    EXPECT(hash_buffers(buffer_count()) == everything, "A dry run wrote to a buffer.");

    const int64_t needed = context.workspace_needed;
    if (one_in(2)) {
        const int64_t skipped = choose(64);
        context.workspace = (char *)new_buffer(skipped + needed) + skipped;
        context.workspace_size = needed;
    }
    const uint64_t inputs = hash_buffers(valid.inputs);
    run(valid, &context);
    EXPECT(hash_buffers(valid.inputs) == inputs, "An input was written.");
    EXPECT(context.workspace_needed == needed, "The dry run gave another size of workspace.");
    return context;
}

void expect_success(call valid, sg_backend backend) {
    succeed(valid, backend);
}

void expect_all_written(call forward, sg_backend backend, void *saved, int64_t size) {
    sg_context context = succeed(forward, backend);
    const size_t used = (size_t)(size - context.saved_unused);
    const void *first = memcpy(new_buffer(size), saved, used);
    EXPECT(memcmp((char *)saved + used, (char *)first + used, (size_t)size - used) == 0,
           "Forward wrote to the bytes that it says are unused.");
    memset(saved, 0, (size_t)size);
    if (context.workspace != NULL) {
        memset(context.workspace, 0, (size_t)context.workspace_size);
    }
    run(forward, &context);
    EXPECT(memcmp(first, saved, used) == 0, "Saved state has bytes that forward did not write.");
    memset((char *)saved + used, 0xFF, (size_t)context.saved_unused);
}

void expect_no_trace_of_threads(call valid) {
    sg_context context = choose_context(SG_BACKEND_NATIVE);
    context.threads = 1;
    run(valid, &context);
    const uint64_t alone = hash_buffers(buffer_count());
    context.threads = 2 + (int32_t)choose(7);
    run(valid, &context);
    EXPECT(hash_buffers(buffer_count()) == alone, "%d threads changed a result.",
           (int)context.threads);
}

void expect_refusal(call invalid, sg_context context) {
    const uint64_t everything = hash_buffers(buffer_count());
    EXPECT(invalid.function(invalid.arguments, &context) != SG_OK, "An invalid call succeeded.");
    EXPECT(context.message[0] != '\0' || context.struct_size < sizeof context,
           "A refusal has no message.");
    EXPECT(hash_buffers(buffer_count()) == everything, "A refused call wrote to a buffer: %s",
           context.message);
}

void expect_refusal_of_context(call valid) {
    sg_context context = choose_context(SG_BACKEND_NATIVE);
    dry_run(valid, &context);
    const int64_t fault = choose(6);
    if (fault == 0 && context.least_budget > 0) {
        context.memory_budget = ONE_OF(int64_t, context.least_budget - 1, 0, -1, INT64_MIN);
    } else if (fault == 1 && context.workspace_needed > 0) {
        context.workspace = new_buffer(1);
        context.workspace_size = ONE_OF(int64_t, context.workspace_needed - 1, 0, INT64_MIN);
    } else if (fault == 2) {
        context.backend = ONE_OF(int32_t, -1, 2, INT32_MAX);
    } else if (fault == 3) {
        context.threads = ONE_OF(int32_t, -1, INT32_MIN);
    } else if (fault == 4) {
        context.isa = "%s%n, which is a name too long for the message to hold all of it";
    } else {
        context.struct_size = ONE_OF(size_t, 0, sizeof context - 1, SIZE_MAX);
    }
    expect_refusal(valid, context);
}
