/* What the native LSTM's forward and backward share.
 *
 * A token is one sequence at one time step, and has the number t * batch + b. Each time step is one
 * matrix product. A task of it takes SG_UNITS hidden units of some sequences, and its epilogue runs
 * the cell on them. */
#ifndef SG_OPS_LSTM_ENGINE_H
#define SG_OPS_LSTM_ENGINE_H

#include "ops/lstm/job.h"
#include "ops/matmul/sizing.h"
#include "runtime/parallel.h"

enum { SG_UNITS = SG_PANEL_MULTIPLE, SG_TASK_SEQUENCES = 96 };

typedef struct sg_lstm_engine {
    const sg_lstm_job *job;
    const sg_kernels *kernels;
    const sg_microkernel *microkernel;
    int64_t tokens;
    int64_t padded; /* the hidden size, rounded up to whole vectors */
    int64_t t;      /* the current time step */

    /* The saved state. A row of `gates` is in groups of [4, SG_UNITS], so that one task has all
     * four gates of its units. The last group has fewer units, padded to whole vectors. */
    float *gates; /* [tokens, gates_stride] */
    float *h;     /* [1 + time, batch, padded], starting with the initial state */
    float *c;     /* likewise */
    int64_t gates_stride;
} sg_lstm_engine;

/* `state` is the saved state, or NULL while the workspace is being counted. */
sg_lstm_engine sg_lstm_engine_of(const sg_lstm_job *job, float *state);

/* What the products of all time steps have in common: a row for each sequence, and how the tasks
 * are shared between the threads. */
sg_matmul sg_lstm_step_product(const sg_lstm_engine *engine, int64_t depth);

/* The cell of sequence b at the current step, for `count` units from `unit` on. `update` is a
 * buffer of SG_UNITS values for zoneout's mask. */
sg_lstm_units sg_lstm_cell(const sg_lstm_engine *engine, int64_t b, int64_t unit, int count,
                           float *update);

/* Step t of a [time, batch, ...] tensor, or all of a tensor with fewer dimensions. */
sg_rows sg_lstm_rows(const sg_lstm_engine *engine, const sg_tensor *tensor, int64_t t);

/* Room for a matrix in the microkernel's dtype, which can be a product's left operand. */
sg_rows sg_lstm_take_rows(const sg_lstm_engine *engine, sg_workspace *workspace, int64_t rows,
                          int64_t columns);

#endif
