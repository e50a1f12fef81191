/* The LSTM's cell and its gradients. suregrad.h has the formulas. */
#ifndef SG_KERNELS_SHARED_LSTM_CELL_H
#define SG_KERNELS_SHARED_LSTM_CELL_H

#include "kernels/shared/maths.h"

static void cell_forward(const sg_lstm_units *given, const float *bias, const float *h_before,
                         float *h) {
    const sg_lstm_units cell = *given;
    const ptrdiff_t stride = (ptrdiff_t)(cell.count + SG_LANES - 1) / SG_LANES * SG_LANES;
    for (int unit = 0; unit < cell.count; unit += SG_LANES) {
        vec gates[4];
        vec unused;
        SG_UNROLL
        for (int gate = 0; gate < 4; gate++) {
            const ptrdiff_t at = gate * stride + unit;
            const vec sum = vec_add(vec_load(cell.gates + at), vec_load(bias + at));
            gates[gate] = gate == 1 ? vec_tanh(sum, &unused) : vec_sigmoid(sum);
            vec_store(cell.gates + at, gates[gate]);
        }
        const vec c =
            vec_fma(gates[2], vec_load(cell.c_before + unit), vec_mul(gates[0], gates[1]));
        vec next = vec_mul(gates[3], vec_tanh(c, &unused));
        if (cell.update != NULL) {
            const vec update = vec_load(cell.update + unit);
            const vec kept = vec_mul(vec_sub(vec_set(1.0F), update), vec_load(h_before + unit));
            next = vec_fma(update, next, kept);
        }
        vec_store(cell.c + unit, c);
        vec_store(h + unit, next);
    }
}

/* The derivative of a sigmoid whose value is `gate`, times `factor`. */
SG_INLINE vec through_sigmoid(vec gate, vec factor) {
    return vec_mul(vec_mul(gate, vec_sub(vec_set(1.0F), gate)), factor);
}

static void cell_backward(const sg_lstm_units *given, float *grad_h, float *grad_c,
                          float *grad_gates) {
    const sg_lstm_units cell = *given;
    const ptrdiff_t stride = (ptrdiff_t)(cell.count + SG_LANES - 1) / SG_LANES * SG_LANES;
    const vec one = vec_set(1.0F);
    for (int unit = 0; unit < cell.count; unit += SG_LANES) {
        const vec i = vec_load(cell.gates + unit);
        const vec g = vec_load(cell.gates + stride + unit);
        const vec f = vec_load(cell.gates + 2 * stride + unit);
        const vec o = vec_load(cell.gates + 3 * stride + unit);
        vec through_h = vec_load(grad_h + unit);
        vec passed = vec_set(0.0F);
        if (cell.update != NULL) {
            const vec update = vec_load(cell.update + unit);
            passed = vec_mul(vec_sub(one, update), through_h);
            through_h = vec_mul(update, through_h);
        }
        vec slope;
        const vec squashed = vec_tanh(vec_load(cell.c + unit), &slope);
        const vec through_c = vec_fma(vec_mul(through_h, o), slope, vec_load(grad_c + unit));
        const vec g_slope = vec_mul(vec_sub(one, g), vec_add(one, g));
        const vec before = vec_load(cell.c_before + unit);
        vec_store(grad_gates + unit, through_sigmoid(i, vec_mul(through_c, g)));
        vec_store(grad_gates + stride + unit, vec_mul(g_slope, vec_mul(through_c, i)));
        vec_store(grad_gates + 2 * stride + unit, through_sigmoid(f, vec_mul(through_c, before)));
        vec_store(grad_gates + 3 * stride + unit, through_sigmoid(o, vec_mul(through_h, squashed)));
        vec_store(grad_h + unit, passed);
        vec_store(grad_c + unit, vec_mul(through_c, f));
    }
}

#endif
