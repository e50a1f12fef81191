/* The header of the state that a loss's forward saves, which ties it to its problem. */
#ifndef SG_OPS_LOSS_SAVED_H
#define SG_OPS_LOSS_SAVED_H

#include "ops/loss/job.h"

/* Gives the job its saved state, which must hold `least` bytes. `job->forward` must be set. */
sg_status sg_attach_saved(sg_job *job, const void *saved, int64_t size, int64_t least);

/* Engines call this before they write anything. In forward it clears the header and the records, so
 * that no byte of them is left over, and a cancelled call leaves nothing that backward accepts. */
void sg_start_saved(const sg_job *job);

/* What identifies the job's problem. `teacher` may be NULL. */
sg_saved_problem sg_describe_job(const sg_job *job, const sg_job *teacher, uint64_t magic);

/* Completes the header after a successful forward. */
void sg_finish_saved(const sg_job *job, const sg_saved_problem *problem);

/* Fails unless the header is that of this problem. `forward` is the function's name. */
sg_status sg_check_saved(const sg_job *job, const sg_saved_problem *problem, const char *forward);

#endif
