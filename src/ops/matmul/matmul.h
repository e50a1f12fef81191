/* The driver of every matrix product in the library:
 *
 *     C [rows, columns] = A [rows, depth] @ B [depth, columns], summed in float32
 *
 * It owns the loops, the threads, the packing and the prefetching. An operation describes its
 * product in an sg_matmul, and does the rest of its work in the epilogue.
 *
 * C is cut into tasks. One thread sums all of a task, a slice at a time, and then calls the
 * epilogue while the sums are still in its cache. So the results depend on slice_depth and splits,
 * but not on the number of threads or on the size of a task.
 *
 *                              B  +-------+-------+
 *                                 | slice |       |  slice_depth
 *                                 +-------+-------+
 *                                 |       |       |
 *                                 +-------+-------+
 *     A  +-------+-------+     C  +-------+-------+
 *        | slice |       |        | task  |       |  task_rows
 *        +-------+-------+        +-------+-------+
 *        |       |       |        |       |       |
 *        +-------+-------+        +-------+-------+
 *                               task_columns
 *
 * A slice is in turn cut into microtiles, which the microkernel sums in registers. */
#ifndef SG_OPS_MATMUL_MATMUL_H
#define SG_OPS_MATMUL_MATMUL_H

#include "ops/matmul/pack.h"
#include "runtime/workspace.h"

/* A or B. Set `matrix` or `panels`. */
typedef struct sg_operand {
    /* A matrix of any float dtype and strides. The driver converts and packs each slice of it in
     * the thread's scratch. At most one of A and B may be given in this way. */
    const sg_rows *matrix;
    /* Values that are packed already. For B they must have the layout of sg_take_panels. */
    sg_panels panels;
    bool no_prefetch; /* for an operand that is in the cache anyway */
} sg_operand;

/* C, whose rows are always written in whole vectors. Zeroed, it stands for the thread's scratch. */
typedef struct sg_output {
    float *data;      /* [rows, columns], or NULL if only the epilogue needs the sums */
    ptrdiff_t stride; /* floats from one row of `data` to the next */
    bool accumulate;  /* add to what `data` holds */
    bool no_prefetch;
    /* Lay out the scratch as [task_columns / SG_LANES, task_rows, SG_LANES], for an epilogue that
     * reduces over the rows. Otherwise it is [task_rows, task_columns]. */
    bool by_vector;
} sg_output;

/* One task, as the epilogue sees it. */
typedef struct sg_matmul_task {
    sg_rect rect; /* its part of C */
    int64_t split;
    int thread;
    /* Vector j of the task's row i is at sums + i * row_stride + j * vector_stride. Unless the
     * output is by_vector, that makes each row contiguous. The epilogue may overwrite them. */
    float *sums;
    ptrdiff_t row_stride;
    ptrdiff_t vector_stride;
} sg_matmul_task;

/* One thread's memory. */
typedef struct sg_matmul_scratch {
    float *sums;  /* [task_rows, task_columns], unless the output has `data` */
    char *packed; /* one slice of the operand that is given as a matrix, if there is one */
} sg_matmul_scratch;

typedef struct sg_matmul {
    const sg_microkernel *microkernel;
    int64_t rows;
    int64_t columns;
    int64_t depth; /* may be 0: the product is then zero, and the epilogue still runs */
    sg_operand a;
    sg_operand b;
    sg_output c;

    /* The most of C in one task. task_columns is a multiple of SG_PANEL_MULTIPLE. */
    int task_rows;
    int task_columns;
    /* A thread runs neighbouring tasks. They share their rows of A, or with this flag their columns
     * of B. Share the operand that is more costly to fetch. */
    bool share_columns;
    /* Each thread takes its tasks from the last to the first. If the same B is used again and
     * again, alternating this starts each product on the part that is still in the cache. */
    bool backwards;
    /* The most of B in one slice, which should fit a core's cache. slice_depth fills whole words.
     * slice_columns is a multiple of SG_PANEL_MULTIPLE, or 0 for all of the task's columns. */
    int slice_depth;
    int slice_columns;
    /* Optional, for a C that is too small to occupy the threads: cuts the depth into this many
     * splits, each with tasks of its own. c.data must then be NULL, and the epilogue gets the
     * sums of each split separately. */
    int64_t splits;

    /* Optional: [slices, rows], with row_scale_stride floats from one slice of the depth to the
     * next. Each slice's sums are multiplied by these factors before they are added up. */
    const float *row_scale;
    ptrdiff_t row_scale_stride;

    /* Optional: one more product, which each task adds to its sums before the epilogue. Only its
     * microkernel, operands, depth and slices may differ, and its c.accumulate must be set. */
    const struct sg_matmul *plus;

    /* Optional. Called once for each task, on any thread and at the same time as other tasks. */
    void (*epilogue)(const void *data, const sg_matmul_task *task);
    /* Optional: lists the memory that the epilogue will use, to prefetch during the last slice.
     * `regions` is [SG_REGIONS], and starts empty. */
    void (*epilogue_regions)(const void *data, const sg_matmul_task *task, sg_region *regions);
    const void *data;

    const sg_matmul_scratch *scratch; /* [call->threads]; NULL if neither buffer is needed */
} sg_matmul;

/* Runs every task and waits for them. It allocates nothing, and fails only if it is cancelled. */
sg_status sg_run_matmul(sg_call *call, const sg_matmul *matmul);

#endif
