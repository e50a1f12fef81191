/* The activations of an MLP, and their gradients. suregrad.h has the formulas. */
#ifndef SG_KERNELS_SHARED_ACTIVATIONS_H
#define SG_KERNELS_SHARED_ACTIVATIONS_H

#include "kernels/shared/maths.h"

typedef struct activated {
    vec value;
    vec slope;
} activated;

/* x * sigmoid(u), where u has the derivative du. */
SG_INLINE activated times_sigmoid(vec x, vec u, vec du) {
    const vec one = vec_set(1.0F);
    const vec small = vec_exp(vec_floor_exponent(vec_copy_sign(u, vec_set(-1.0F))));
    const vec upper = vec_div(one, vec_add(one, small)); /* sigmoid(|u|) */
    const vec lower = vec_mul(small, upper);             /* sigmoid(-|u|) */
    const vec sigmoid = vec_if_greater(u, vec_set(0.0F), upper, lower);
    return (activated){vec_mul(x, sigmoid),
                       vec_fma(vec_mul(vec_mul(upper, lower), x), du, sigmoid)};
}

/* The normal distribution's tail beyond |x| is exp(-x^2 / 2) times a polynomial in
 * t = 1 / (1 + 0.28 |x|). That is a minimax fit for |x| up to 13.3, to a relative 5.2e-8. */
SG_INLINE activated exact_gelu(vec x) {
    static const float TERMS[] = {0x1.6ed032p-6F, -0x1.4d495cp-4F, 0x1.0c91d4p-4F,
                                  0x1.a62a34p-6F, 0x1.97c6bp-5F,   0x1.7f63d8p-4F,
                                  0x1.9bc516p-4F, 0x1.caf7c4p-4F,  0x1.c974eap-4F};
    const vec one = vec_set(1.0F);
    const vec t = vec_div(one, vec_fma(vec_copy_sign(x, one), vec_set(0.28F), one));
    const vec bell = vec_exp(vec_floor_exponent(vec_mul(vec_mul(x, x), vec_set(-0.5F))));
    vec series = vec_set(TERMS[0]);
    SG_UNROLL
    for (int term = 1; term < 9; term++) {
        series = vec_fma(series, t, vec_set(TERMS[term]));
    }
    const vec tail = vec_mul(vec_mul(series, t), bell);
    const vec below = vec_if_greater(x, vec_set(0.0F), vec_sub(one, tail), tail);
    return (activated){vec_mul(x, below), vec_fma(vec_mul(bell, x), vec_set(0.39894228F), below)};
}

SG_INLINE activated apply_activation(int activation, vec x) {
    const vec zero = vec_set(0.0F);
    const vec one = vec_set(1.0F);
    const vec positive = vec_max(zero, x);
    switch (activation) {
    case SG_RELU:
        return (activated){positive, vec_if_greater(x, zero, one, zero)};
    case SG_RELU_SQUARED:
        return (activated){vec_mul(positive, positive), vec_add(positive, positive)};
    case SG_SILU:
        return times_sigmoid(x, x, one);
    case SG_GELU_SIGMOID:
        return times_sigmoid(x, vec_mul(x, vec_set(1.702F)), vec_set(1.702F));
    case SG_GELU_TANH: { /* (1 + tanh(u)) / 2 is sigmoid(2 u) */
        const vec linear = vec_set(1.59576912F);
        const vec square = vec_mul(x, x);
        return times_sigmoid(x, vec_mul(x, vec_fma(square, vec_set(0.0713548163F), linear)),
                             vec_fma(square, vec_set(0.214064449F), linear));
    }
    default:
        return exact_gelu(x);
    }
}

static void units_forward(const sg_mlp_units *given, float *hidden) {
    const sg_mlp_units units = *given;
    for (int at = 0; at < units.count; at += SG_LANES) {
        const vec up = vec_load(units.up + at);
        const vec x = units.gate != NULL ? vec_load(units.gate + at) : up;
        const vec value = apply_activation(units.activation, x).value;
        vec_store(hidden + at, units.gate != NULL ? vec_mul(value, up) : value);
    }
}

static void units_backward(const sg_mlp_units *given, float *hidden, float *grad_gate,
                           float *grad_up) {
    const sg_mlp_units units = *given;
    for (int at = 0; at < units.count; at += SG_LANES) {
        const vec up = vec_load(units.up + at);
        const vec upstream = vec_load(hidden + at);
        const vec x = units.gate != NULL ? vec_load(units.gate + at) : up;
        const activated f = apply_activation(units.activation, x);
        if (units.gate != NULL) {
            vec_store(grad_gate + at, vec_mul(vec_mul(upstream, up), f.slope));
            vec_store(grad_up + at, vec_mul(upstream, f.value));
            vec_store(hidden + at, vec_mul(f.value, up));
        } else {
            vec_store(grad_up + at, vec_mul(upstream, f.slope));
            vec_store(hidden + at, f.value);
        }
    }
}

#endif
