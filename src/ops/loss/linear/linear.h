/* The native engine of the fused linear loss. */
#ifndef SG_OPS_LOSS_LINEAR_LINEAR_H
#define SG_OPS_LOSS_LINEAR_LINEAR_H

#include "ops/loss/job.h"

/* Plans the job and, unless it is a dry run, computes it. */
sg_status sg_run_linear(sg_job *job);

#endif
