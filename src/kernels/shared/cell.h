/* An LSTM's gates, and their gradients. */
#ifndef SG_KERNELS_SHARED_CELL_H
#define SG_KERNELS_SHARED_CELL_H

#include "kernels/shared/maths.h"

static void cell_forward(const sg_lstm_units *given, const float *bias, const float *h_before,
                         float *h) {
    const sg_lstm_units cell = *given;
    for (int unit = 0; unit < cell.count; unit += SG_LANES) {
        vec gates[4];
        vec unused;
        SG_UNROLL
        for (int gate = 0; gate < 4; gate++) {
            const ptrdiff_t at = gate * cell.gate_stride + unit;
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

static void cell_backward(const sg_lstm_units *given, float *to_h, float *to_c, float *to_gates) {
    const sg_lstm_units cell = *given;
    const ptrdiff_t stride = (ptrdiff_t)(cell.count + SG_LANES - 1) / SG_LANES * SG_LANES;
    const vec one = vec_set(1.0F);
    for (int unit = 0; unit < cell.count; unit += SG_LANES) {
        const vec i = vec_load(cell.gates + unit);
        const vec g = vec_load(cell.gates + cell.gate_stride + unit);
        const vec f = vec_load(cell.gates + 2 * cell.gate_stride + unit);
        const vec o = vec_load(cell.gates + 3 * cell.gate_stride + unit);
        vec of_h = vec_load(to_h + unit);
        vec passed = vec_set(0.0F);
        if (cell.update != NULL) {
            const vec update = vec_load(cell.update + unit);
            passed = vec_mul(vec_sub(one, update), of_h);
            of_h = vec_mul(update, of_h);
        }
        vec slope;
        const vec squashed = vec_tanh(vec_load(cell.c + unit), &slope);
        const vec of_c = vec_fma(vec_mul(of_h, o), slope, vec_load(to_c + unit));
        const vec g_slope = vec_mul(vec_sub(one, g), vec_add(one, g));
        const vec before = vec_load(cell.c_before + unit);
        vec_store(to_gates + unit, through_sigmoid(i, vec_mul(of_c, g)));
        vec_store(to_gates + stride + unit, vec_mul(g_slope, vec_mul(of_c, i)));
        vec_store(to_gates + 2 * stride + unit, through_sigmoid(f, vec_mul(of_c, before)));
        vec_store(to_gates + 3 * stride + unit, through_sigmoid(o, vec_mul(of_h, squashed)));
        vec_store(to_h + unit, passed);
        vec_store(to_c + unit, vec_mul(of_c, f));
    }
}

#endif
