/* What the native forward and backward share: the saved state, and the operands of products.
 *
 * A token is one sequence at one time step, numbered t * batch + b. A task takes a block of hidden
 * units for a span of the batch, and runs the gates while their product is still in the cache. */
#ifndef SG_OPS_LSTM_ENGINE_H
#define SG_OPS_LSTM_ENGINE_H

#include "ops/lstm/job.h"
#include "ops/matmul/pack.h"
#include "runtime/parallel.h"
#include "runtime/sizes.h"
#include "runtime/workspace.h"

enum { SG_UNITS = SG_PANEL_MULTIPLE, SG_BATCH_SPAN = 96, SG_TOKEN_SPAN = 192 };

/* Rows of words, as the left operand of a product. */
typedef struct sg_word_rows {
    char *data;
    ptrdiff_t stride;
    int64_t steps;
} sg_word_rows;

/* Blocks of SG_UNITS columns, each with all its steps, as the right operand. */
typedef struct sg_blocks {
    char *data;
    int64_t steps;
} sg_blocks;

typedef struct sg_lstm_engine {
    const sg_lstm_job *job;
    const sg_kernels *kernels;
    const sg_matmul *matmul;
    int64_t tokens;
    int64_t blocks; /* of hidden units */
    int64_t spans;  /* of the batch */
    int64_t span;
    bool by_sequence; /* neighbouring tasks share their sequences, and not their units */
    int64_t t;        /* the time step at hand */

    /* The saved state. h and c start with the initial state, so a token's own row is `batch` on. */
    int64_t padded; /* the hidden size in whole vectors, which is also the distance of two gates */
    int64_t gates_row;
    float *gates;
    float *h;
    float *c;
} sg_lstm_engine;

/* Some units of some sequences. */
typedef struct sg_lstm_task {
    int64_t unit;
    int64_t first;
    int units;
    int sequences;
} sg_lstm_task;

/* `state` has room for sg_lstm_state_floats(), or is NULL while the workspace is counted. */
sg_lstm_engine sg_lstm_engine_of(const sg_lstm_job *job, float *state);
int64_t sg_lstm_state_floats(const sg_lstm_job *job);

sg_lstm_task sg_lstm_task_at(const sg_lstm_engine *engine, int64_t task);
/* `buffer` holds SG_UNITS values, for the zoneout's. */
sg_lstm_units sg_lstm_cell(const sg_lstm_engine *engine, sg_lstm_task task, int64_t b,
                           float *buffer);

/* One time step of a [T, B, ...] tensor, or all of one with fewer dimensions. */
sg_rows sg_lstm_rows(const sg_lstm_engine *engine, const sg_tensor *tensor, int64_t t);
/* Fills whole vectors, with zeros behind the values or for an absent tensor. */
void sg_lstm_read(const sg_rows *rows, int64_t row, int64_t column, int count, float *to);

static inline void sg_prefetch_bytes(const void *data, int64_t bytes) {
    for (int64_t at = 0; at < bytes; at += SG_CACHE_LINE) {
        SG_PREFETCH((const char *)data + at);
    }
}

/* A task's units of one row, if the tensor is present. */
static inline void sg_lstm_prefetch(const sg_rows *rows, int64_t row, sg_lstm_task task) {
    if (rows->dtype != SG_NONE && rows->column_stride == 1) {
        sg_prefetch_bytes(sg_row_address(rows, row, task.unit),
                          task.units * sg_dtype_size(rows->dtype));
    }
}

sg_word_rows sg_take_word_rows(const sg_lstm_engine *engine, sg_workspace *workspace, int64_t rows,
                               int64_t values);
/* The same memory as a matrix of values. */
sg_rows sg_values_of(const sg_lstm_engine *engine, sg_word_rows words);

sg_blocks sg_take_blocks(const sg_lstm_engine *engine, sg_workspace *workspace, int64_t blocks,
                         int64_t values);
sg_panels sg_block_panels(const sg_lstm_engine *engine, sg_blocks blocks, int64_t block);

/* C (+)= the rows of `a` from `first` on, times a block of `b`. `product` gives C and its size. */
void sg_lstm_multiply(const sg_lstm_engine *engine, sg_word_rows a, int64_t first, sg_blocks b,
                      int64_t block, sg_product product);

#endif
