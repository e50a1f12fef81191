/* Scratch memory. An operation lays out its buffers twice with the same code: first on an empty
 * workspace, which only counts bytes, and again after sg_workspace_acquire. */
#ifndef SG_RUNTIME_WORKSPACE_H
#define SG_RUNTIME_WORKSPACE_H

#include "runtime/call.h"

typedef struct sg_workspace {
    char *base;  /* NULL while counting */
    void *owned; /* what to free, if the caller brought no workspace */
    int64_t used;
} sg_workspace;

/* The next `count` elements of `size` bytes, on a cache line of their own, not cleared. */
void *sg_workspace_take(sg_workspace *workspace, int64_t count, int64_t size);

/* Reports the bytes counted so far in the context and, unless this is a dry run, provides them. */
sg_status sg_workspace_acquire(sg_call *call, sg_workspace *workspace);
void sg_workspace_release(sg_workspace *workspace);

/* Asks for huge pages behind a large buffer. Fresh 4 KiB pages can cost more than the arithmetic
 * that fills them, above all on a virtual machine. */
void sg_advise_huge_pages(void *data, int64_t bytes);

#endif
