/* Scalar conversions between float and the 16-bit formats, rounding to nearest even. None makes a
 * subnormal float on the way, so flush-to-zero does not change them. */
#ifndef SG_BASE_HALF_H
#define SG_BASE_HALF_H

#include <stdint.h>
#include <string.h>

static inline uint32_t sg_float_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float sg_bits_float(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline float sg_from_bfloat16(uint16_t value) {
    return sg_bits_float((uint32_t)value << 16);
}

static inline uint16_t sg_to_bfloat16(float value) {
    const uint32_t bits = sg_float_bits(value);
    const uint32_t rounded = bits + 0x7FFFU + ((bits >> 16) & 1U);
    const uint32_t quiet_nan = bits | 0x00400000U;
    return (uint16_t)(((bits & 0x7FFFFFFFU) > 0x7F800000U ? quiet_nan : rounded) >> 16);
}

static inline float sg_from_float16(uint16_t value) {
    const uint32_t sign = (uint32_t)(value & 0x8000U) << 16;
    const uint32_t magnitude = value & 0x7FFFU;
    if (magnitude < 0x0400U) {
        return sg_bits_float(sign | sg_float_bits((float)magnitude * 0x1p-24F));
    }
    const uint32_t exponent_gap = magnitude >= 0x7C00U ? 255U - 31U : 127U - 15U;
    return sg_bits_float(sign | ((magnitude << 13) + (exponent_gap << 23)));
}

static inline uint16_t sg_to_float16(float value) {
    const uint32_t sign = (sg_float_bits(value) >> 16) & 0x8000U;
    const uint32_t magnitude = sg_float_bits(value) & 0x7FFFFFFFU;
    if (magnitude >= 0x47800000U) { /* 65536 or more, or NaN */
        return (uint16_t)(sign | (magnitude > 0x7F800000U ? 0x7E00U : 0x7C00U));
    }
    if (magnitude < 0x38800000U) {
        /* A subnormal float16 is a multiple of 2^-24, which is the spacing of floats at 0.5. */
        return (uint16_t)(sign | (sg_float_bits(sg_bits_float(magnitude) + 0.5F) & 0xFFFFU));
    }
    const uint32_t rounded = magnitude + 0x0FFFU + ((magnitude >> 13) & 1U);
    return (uint16_t)(sign | ((rounded - ((127U - 15U) << 23)) >> 13));
}

#endif
