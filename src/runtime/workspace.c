#include "runtime/workspace.h"

#include <stdlib.h>

#if defined(__linux__)
#include <sys/mman.h>
#endif

#include "base/sizes.h"
#include "runtime/tensor.h"

/* Under AddressSanitizer a poisoned gap follows each buffer, so that overruns inside the one
 * allocation are caught too. */
#if defined(SG_SANITIZED)
#include <sanitizer/asan_interface.h>
enum { GAP = SG_CACHE_LINE };
#else
#define ASAN_POISON_MEMORY_REGION(address, size) ((void)(address), (void)(size))
enum { GAP = 0 };
#endif

static char *align_up(void *pointer, uintptr_t alignment) {
    return (char *)pointer + (alignment - (uintptr_t)pointer % alignment) % alignment;
}

void *sg_workspace_take(sg_workspace *workspace, int64_t count, int64_t size) {
    const int64_t bytes = sg_mul(count, size);
    const int64_t padded = sg_add(sg_round_up(bytes, SG_CACHE_LINE), GAP);
    char *buffer = workspace->base != NULL ? workspace->base + workspace->used : NULL;
    if (buffer != NULL && workspace->owned != NULL) {
        ASAN_POISON_MEMORY_REGION(buffer + bytes, (size_t)(padded - bytes));
    }
    workspace->used = sg_add(workspace->used, padded);
    return buffer;
}

/* Reports the bytes that were counted and, unless this is a dry run, provides them. */
static sg_status acquire(sg_call *call, sg_workspace *workspace) {
    sg_context *context = &call->context;
    const int64_t needed = sg_add(workspace->used, SG_CACHE_LINE);
    if (needed >= SG_SIZE_LIMIT) {
        return SG_FAIL(call, SG_ERROR_OVERFLOW,
                       "The workspace for these shapes does not fit the address space.");
    }
    context->workspace_needed = needed;
    if (context->dry_run) {
        return SG_OK;
    }
    void *memory = context->workspace;
    if (memory == NULL) {
        memory = workspace->owned = malloc((size_t)needed);
        if (memory == NULL) {
            return SG_FAIL(
                call, SG_ERROR_MEMORY,
                "Could not allocate %lld bytes of workspace. Pass fewer tokens at a time%s.",
                (long long)needed, context->least_budget > 0 ? ", or lower memory_budget" : "");
        }
        sg_advise_huge_pages(memory, needed);
    } else if (context->workspace_size < needed) {
        return SG_FAIL(call, SG_ERROR_MEMORY,
                       "context.workspace_size is %lld, but this call needs %lld bytes. A dry_run "
                       "gives the size beforehand.",
                       (long long)context->workspace_size, (long long)needed);
    }
    sg_add_output(&call->buffers, "context.workspace", context->workspace, needed, 1);
    SG_TRY(sg_check_overlaps(call));
    workspace->base = align_up(memory, SG_CACHE_LINE);
    workspace->used = 0;
    return SG_OK;
}

sg_status sg_with_workspace(sg_call *call, void (*lay_out)(void *data, sg_workspace *workspace),
                            sg_status (*run)(void *data), void *data) {
    sg_workspace workspace = {0};
    lay_out(data, &workspace);
    sg_status status = acquire(call, &workspace);
    if (workspace.base != NULL) {
        lay_out(data, &workspace);
        status = run(data);
    }
    free(workspace.owned);
    return status;
}

void sg_advise_huge_pages(void *data, int64_t bytes) {
#if defined(MADV_HUGEPAGE)
    const int64_t huge_page = 2 * SG_MIB;
    if (bytes >= 2 * huge_page) {
        char *first = align_up(data, (uintptr_t)huge_page);
        const int64_t whole_pages = (bytes - (first - (char *)data)) / huge_page;
        /* Only advice: where it is refused, small pages give the same results. */
        (void)madvise(first, (size_t)(whole_pages * huge_page), MADV_HUGEPAGE);
    }
#else
    (void)data;
    (void)bytes;
#endif
}
