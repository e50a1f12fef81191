/* Scratch memory. All of a call's buffers lie in one allocation, which the caller may own. */
#ifndef SG_RUNTIME_WORKSPACE_H
#define SG_RUNTIME_WORKSPACE_H

#include "runtime/call.h"

typedef struct sg_workspace {
    char *base;  /* NULL while bytes are only counted */
    void *owned; /* what to free, if the caller brought no workspace */
    int64_t used;
} sg_workspace;

/* Runs an operation in its workspace. `lay_out` takes the operation's buffers, and is called twice:
 * first to count their bytes, when every buffer is NULL, and then with the memory. `run` follows.
 * A dry run stops after the count, which is reported in context.workspace_needed. Otherwise the
 * last check before `run` is that the call's outputs overlap nothing, the workspace included. */
sg_status sg_with_workspace(sg_call *call, void (*lay_out)(void *data, sg_workspace *workspace),
                            sg_status (*run)(void *data), void *data);

/* The next `count` elements of `size` bytes. They start a cache line, and are not cleared. */
void *sg_workspace_take(sg_workspace *workspace, int64_t count, int64_t size);

/* Asks for huge pages behind a large buffer. Faulting in fresh 4 KiB pages can cost more than the
 * arithmetic that fills them, above all on a virtual machine. */
void sg_advise_huge_pages(void *data, int64_t bytes);

#endif
