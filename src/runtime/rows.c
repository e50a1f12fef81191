#include "runtime/rows.h"

#include "base/sizes.h"

sg_rows sg_rows_of(const sg_kernels *kernels, const sg_tensor *tensor, int round_to) {
    const int last = tensor->ndim - 1;
    return (sg_rows){
        .kernels = kernels,
        .data = tensor->data,
        .row_stride = last > 0 ? tensor->strides[0] : 0,
        .column_stride = last >= 0 && tensor->shape[last] > 1 ? tensor->strides[last] : 1,
        .dtype = tensor->dtype,
        .round_to = round_to == tensor->dtype ? SG_NONE : round_to,
    };
}

static void widen(const sg_kernels *kernels, int dtype, float *to, const uint16_t *from,
                  int count) {
    (dtype == SG_BFLOAT16 ? kernels->from_bfloat16 : kernels->from_float16)(to, from, count);
}

static void narrow(const sg_kernels *kernels, int dtype, uint16_t *to, const float *from,
                   int count) {
    (dtype == SG_BFLOAT16 ? kernels->to_bfloat16 : kernels->to_float16)(to, from, count);
}

static const uint16_t *gather_16_bit(const uint16_t *from, int64_t stride, int count,
                                     uint16_t *buffer) {
    if (stride == 1) {
        return from;
    }
    for (int i = 0; i < count; i++) {
        buffer[i] = from[i * stride];
    }
    return buffer;
}

static const float *read_unrounded(const sg_rows *rows, const void *from, int count,
                                   float *buffer) {
    const int64_t stride = rows->column_stride;
    if (sg_is_16_bit(rows->dtype)) {
        uint16_t gathered[SG_ROW_BUFFER];
        widen(rows->kernels, rows->dtype, buffer, gather_16_bit(from, stride, count, gathered),
              count);
    } else if (rows->dtype == SG_FLOAT64) {
        for (int i = 0; i < count; i++) {
            buffer[i] = (float)((const double *)from)[i * stride];
        }
    } else if (stride != 1) {
        for (int i = 0; i < count; i++) {
            buffer[i] = ((const float *)from)[i * stride];
        }
    } else {
        return from;
    }
    return buffer;
}

const float *sg_read_row(const sg_rows *rows, int64_t row, int64_t column, int count,
                         float *buffer) {
    if (sg_rows_are(rows, SG_FLOAT32)) {
        return (const float *)sg_row_address(rows, row, column);
    }
    /* Only gathering and rounding go through buffers of limited size. */
    const int most = sg_rows_are(rows, rows->dtype) ? count : SG_ROW_BUFFER;
    for (int done = 0; done < count; done += most) {
        const int some = (int)sg_min(most, count - done);
        const float *values =
            read_unrounded(rows, sg_row_address(rows, row, column + done), some, buffer + done);
        if (rows->round_to != SG_NONE) {
            uint16_t rounded[SG_ROW_BUFFER];
            narrow(rows->kernels, rows->round_to, rounded, values, some);
            widen(rows->kernels, rows->round_to, buffer + done, rounded, some);
        }
    }
    return buffer;
}

const uint16_t *sg_read_bfloat16_row(const sg_rows *rows, int64_t row, int64_t column, int count,
                                     uint16_t *buffer) {
    const void *from = sg_row_address(rows, row, column);
    if (rows->dtype == SG_BFLOAT16) {
        return gather_16_bit(from, rows->column_stride, count, buffer);
    }
    float wide[SG_ROW_BUFFER];
    rows->kernels->to_bfloat16(buffer, read_unrounded(rows, from, count, wide), count);
    return buffer;
}

void sg_copy_row(const sg_rows *rows, int64_t row, int64_t column, int count, float *to) {
    const int filled = rows->dtype == SG_NONE ? 0 : count;
    const float *values = filled > 0 ? sg_read_row(rows, row, column, count, to) : to;
    if (values != to) {
        memcpy(to, values, sizeof *to * (size_t)count);
    }
    memset(to + filled, 0, sizeof *to * (size_t)(sg_round_up(count, SG_LANES) - filled));
}

void sg_add_row(const sg_rows *rows, int64_t row, int64_t column, int count, float *to) {
    float buffer[SG_ROW_BUFFER];
    if (rows->dtype != SG_NONE) {
        rows->kernels->accumulate(to, sg_read_row(rows, row, column, count, buffer), 1.0F, count);
    }
}

void sg_write_row(const sg_rows *rows, int64_t row, int64_t column, int count,
                  const float *values) {
    if (rows->dtype == SG_NONE) {
        return;
    }
    void *to = sg_row_address(rows, row, column);
    const int64_t stride = rows->column_stride;
    if (rows->dtype == SG_FLOAT32 && stride == 1) {
        memcpy(to, values, sizeof *values * (size_t)count);
    } else if (rows->dtype == SG_FLOAT32) {
        for (int i = 0; i < count; i++) {
            ((float *)to)[i * stride] = values[i];
        }
    } else if (stride == 1) {
        narrow(rows->kernels, rows->dtype, to, values, count);
    } else {
        for (int done = 0; done < count; done += SG_ROW_BUFFER) {
            const int some = (int)sg_min(SG_ROW_BUFFER, count - done);
            uint16_t rounded[SG_ROW_BUFFER];
            narrow(rows->kernels, rows->dtype, rounded, values + done, some);
            for (int i = 0; i < some; i++) {
                ((uint16_t *)to)[(done + i) * stride] = rounded[i];
            }
        }
    }
}
