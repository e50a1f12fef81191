/* The steps of the reference backend, which its engines for labels and for soft targets share. */
#ifndef SG_OPS_LOSS_REFERENCE_H
#define SG_OPS_LOSS_REFERENCE_H

#include "ops/loss/job.h"
#include "runtime/workspace.h"

/* One head, and the token that it is working on. */
typedef struct sg_reference {
    const sg_job *job;
    double *input;       /* [D]: the token's hidden state */
    double *logprob;     /* [V]: its logits, then their log-probabilities */
    double *gradient;    /* [V]: d logit / d raw logit, then the gradient of each raw logit */
    double *input_sums;  /* [D] */
    double *weight_sums; /* [V, D] */
    double *bias_sums;   /* [V] */
} sg_reference;

/* In the order in which an engine calls them. The three in the middle are for each token. */
void sg_lay_out_reference(void *data, sg_workspace *workspace);
void sg_clear_reference(const sg_reference *self);
sg_status sg_reference_logits(const sg_reference *self, sg_token token);
sg_terms sg_reference_log_softmax(const sg_reference *self, sg_token token, int64_t *argmax);
sg_status sg_reference_propagate(const sg_reference *self, sg_token token);
void sg_write_reference_head(const sg_reference *self);

#endif
