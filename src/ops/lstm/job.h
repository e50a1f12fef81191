/* One checked call of the LSTM, as both backends get it. */
#ifndef SG_OPS_LSTM_JOB_H
#define SG_OPS_LSTM_JOB_H

#include "runtime/tensor.h"

enum { SG_LSTM_HEADER_BYTES = 64 };

typedef struct sg_lstm_job {
    sg_call *call;
    sg_lstm lstm;
    int64_t time;
    int64_t batch;
    int64_t inputs;
    int64_t hidden;
    sg_tensor h; /* forward's outputs, or backward's upstream gradients; either may be absent */
    sg_tensor c;
    sg_lstm_gradients gradients;
    float *saved; /* after the header; NULL if forward keeps nothing */
} sg_lstm_job;

sg_status sg_lstm_native_forward(const sg_lstm_job *job);
sg_status sg_lstm_native_backward(const sg_lstm_job *job);

#endif
