/* The loss as plain float64 loops, a token at a time. It shares no arithmetic with the kernels. */
#ifndef SG_REFERENCE_LOSS_H
#define SG_REFERENCE_LOSS_H

#include "ops/loss/job.h"

sg_status sg_run_reference(sg_job *job);

#endif
