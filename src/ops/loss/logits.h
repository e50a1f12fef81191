/* The native engine for logits that exist already. It reads each row once in forward and once in
 * backward, a piece at a time, and keeps nothing but the token's record. */
#ifndef SG_OPS_LOSS_LOGITS_H
#define SG_OPS_LOSS_LOGITS_H

#include "ops/loss/job.h"

sg_status sg_run_logits(sg_job *job);

#endif
