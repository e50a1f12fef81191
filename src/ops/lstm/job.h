/* One call of the LSTM whose arguments have been checked. */
#ifndef SG_OPS_LSTM_JOB_H
#define SG_OPS_LSTM_JOB_H

#include "runtime/tensor.h"

typedef struct sg_lstm_job {
    sg_call *call;
    sg_lstm lstm;
    int64_t time;
    int64_t batch;
    int64_t inputs;
    int64_t hidden;
    /* [time, batch, hidden]: forward's outputs, or their gradients in backward. Each is optional.
     */
    sg_tensor h;
    sg_tensor c;
    sg_lstm_gradients gradients;
    float *saved; /* the saved state after its header; NULL if no backward will follow */
} sg_lstm_job;

/* The size of the native backend's saved state, which is below SG_LSTM_SAVED(). */
int64_t sg_lstm_state_floats(const sg_lstm_job *job);

sg_status sg_lstm_native_forward(const sg_lstm_job *job);
sg_status sg_lstm_native_backward(const sg_lstm_job *job);

/* Plain float64 loops, which share no arithmetic with the kernels. Backward saves nothing, and runs
 * forward again. */
sg_status sg_lstm_reference(const sg_lstm_job *job, bool backward);

#endif
