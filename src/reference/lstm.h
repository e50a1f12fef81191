/* The LSTM as plain float64 loops. Backward runs forward again, and reads no saved state. */
#ifndef SG_REFERENCE_LSTM_H
#define SG_REFERENCE_LSTM_H

#include "ops/lstm/job.h"

sg_status sg_lstm_reference_forward(const sg_lstm_job *job);
sg_status sg_lstm_reference_backward(const sg_lstm_job *job);

#endif
