/* What a program can ask about the machine it runs on. */
#include <math.h>

#include "runtime/parallel.h"
#include "runtime/tensor.h"

static sg_status get_info(sg_call *call, sg_info *info) {
    sg_info checked;
    SG_TRY(sg_read_struct(call, "info", info, &checked, sizeof checked));
    info->isa = call->kernels->name;
    info->threads = call->threads;
    info->openmp = sg_has_openmp();
    return SG_OK;
}

sg_status sg_get_info(sg_info *info, sg_context *context) {
    sg_call call;
    const sg_status status = sg_call_begin(&call, context);
    return sg_call_end(&call, status == SG_OK ? get_info(&call, info) : status);
}

/* A task takes well under a millisecond, so threads of unequal speed all stay busy. */
enum { PEAK_ROUNDS = 1 << 13, PEAK_TASKS_PER_THREAD = 64 };

static void peak_task(const void *data, sg_task task) {
    (void)task;
    const sg_microkernel *microkernel = data;
    volatile float sink = microkernel->peak(PEAK_ROUNDS);
    (void)sink;
}

static sg_status measure_peak(sg_call *call, sg_dtype dtype, double seconds, double *flops) {
    if (dtype != SG_FLOAT32 && !sg_is_16_bit(dtype)) {
        return SG_FAIL(call, SG_ERROR_DTYPE,
                       "dtype is %d, but must be SG_FLOAT32, SG_BFLOAT16 or SG_FLOAT16.",
                       (int)dtype);
    }
    if (flops == NULL || !isfinite(seconds) || seconds <= 0) {
        return SG_FAIL(call, SG_ERROR_VALUE, "seconds must be positive, and flops not NULL.");
    }
    if (call->context.dry_run) {
        return SG_OK;
    }
    const sg_microkernel *microkernel = sg_microkernel_for(call->kernels, dtype);
    const int64_t tasks = (int64_t)PEAK_TASKS_PER_THREAD * call->threads;
    const double start = sg_now();
    double operations = 0;
    double elapsed;
    do {
        SG_TRY(sg_parallel_for(call, tasks, 1, peak_task, microkernel));
        operations += (double)tasks * PEAK_ROUNDS * microkernel->peak_operations;
        elapsed = sg_now() - start;
    } while (elapsed < seconds);
    *flops = operations / elapsed;
    return SG_OK;
}

sg_status sg_measure_peak(sg_dtype dtype, double seconds, double *flops, sg_context *context) {
    sg_call call;
    const sg_status status = sg_call_begin(&call, context);
    return sg_call_end(&call,
                       status == SG_OK ? measure_peak(&call, dtype, seconds, flops) : status);
}
