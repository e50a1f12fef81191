#include "ops/loss/softmax.h"

#include <float.h>
#include <math.h>

#include "runtime/rows.h"

sg_totals sg_empty_totals(void) {
    return (sg_totals){.max = -FLT_MAX, .top = -FLT_MAX};
}

const float *sg_smoothing_weights(const sg_job *job, int64_t first, int count, float *buffer) {
    if (!job->smooth) {
        return NULL;
    }
    if (sg_present(&job->problem.class_weight)) {
        const sg_rows weights = sg_rows_of(job->call->kernels, &job->problem.class_weight, SG_NONE);
        return sg_read_row(&weights, 0, first, count, buffer);
    }
    for (int index = 0; index < count; index++) {
        buffer[index] = 1.0F;
    }
    return buffer;
}

double sg_add_range(const sg_job *job, sg_totals *totals, const sg_softmax_sums *sums, int lane,
                    int64_t first) {
    const double gap = (double)sums->max[lane] - (double)totals->max;
    const double sum_exp = sums->sum_exp[lane];
    const double moment = job->entropy ? sums->moment[lane] : 0.0;
    double factor = 1.0;
    if (gap > 0) {
        const double shrink = exp(-gap);
        totals->moment = shrink * (totals->moment - gap * totals->sum_exp) + moment;
        totals->sum_exp = shrink * totals->sum_exp + sum_exp;
        totals->max = sums->max[lane];
    } else {
        factor = exp(gap);
        totals->moment += factor * (moment + gap * sum_exp);
        totals->sum_exp += factor * sum_exp;
    }
    if (job->smooth) {
        const double rise = (double)sums->top[lane] - (double)totals->top;
        totals->smooth +=
            sums->smooth[lane] + rise * (rise > 0 ? -totals->weight : sums->weight[lane]);
        totals->weight += sums->weight[lane];
    }
    if ((job->argmax || job->smooth) && sums->top[lane] > totals->top) {
        totals->top = sums->top[lane];
        totals->argmax = first + (int64_t)sums->top_row[lane];
    }
    return factor;
}

sg_record sg_finish_record(const sg_job *job, sg_token token, const sg_totals *totals, double raw) {
    const double softcap = job->problem.softcap;
    sg_record record = {.max = totals->max, .slope = 1.0};
    double logit = sg_scale_at(job, token.position) * raw;
    if (softcap != 0) {
        const double root = cosh(logit / softcap);
        record.slope = 1.0 / (root * root);
        logit = softcap * tanh(logit / softcap);
    }
    /* The softmax of +inf is NaN. At any other entry, the kernels already give that. */
    logit = logit == INFINITY ? NAN : logit;

    const double log_sum_exp = log(totals->sum_exp);
    const double odds = (record.max - logit) + log_sum_exp; /* log(others / label) */
    if (odds > 0) {
        const double rest = log1p(exp(-odds));
        record.nll = odds + rest;
        record.max_logprob = -(log_sum_exp + rest);
        record.logsumexp = record.max - record.max_logprob;
    } else {
        record.nll = log1p(exp(odds));
        record.max_logprob = (record.max - logit) - record.nll;
        record.logsumexp = logit + record.nll;
    }
    if (job->entropy) {
        const double own = record.nll == INFINITY ? 0.0 : exp(-record.nll) * record.nll;
        const double others = totals->moment + record.max_logprob * totals->sum_exp;
        record.entropy = own - exp(record.max_logprob) * others;
    }
    return record;
}

void sg_report_token(const sg_job *job, sg_token token, const sg_totals *totals,
                     const sg_record *record) {
    const double top_nll = totals->top > totals->max ? record->nll : -record->max_logprob;
    const sg_terms stats = {
        .nll = record->nll,
        .smooth = job->class_total * top_nll - totals->smooth,
        .logsumexp = record->logsumexp,
        .entropy = record->entropy,
    };
    job->report(job, token, &stats, totals->argmax);
    if (job->saved != NULL) {
        sg_saved_records(job)[token.position] = *record;
    }
}

sg_token_gradient sg_differentiate_token(const sg_job *job, sg_token token,
                                         const sg_record *record) {
    const sg_terms given = job->coefficients(job, token, record->logsumexp);
    const double scale = sg_scale_at(job, token.position);
    const double top = scale * exp(record->max_logprob);
    const double p = exp(-record->nll);
    /* What multiplies p in the gradient of every logit, apart from the nll's share. */
    const double shared = given.logsumexp + given.smooth * job->class_total;

    double label = given.nll * expm1(-record->nll) + shared * p;
    if (job->smooth) {
        label -= given.smooth * sg_class_weight(job, token.label);
    }
    double constant = given.nll + shared;
    if (job->entropy) {
        label += p > 0 ? given.entropy * p * (record->nll - record->entropy) : 0.0;
        constant -= given.entropy * (record->max_logprob + record->entropy);
    }
    return (sg_token_gradient){
        .constant = top * constant,
        .linear = -top * given.entropy,
        .smooth = scale * given.smooth,
        .label = scale * record->slope * label,
        .total = scale * given.logsumexp,
    };
}
