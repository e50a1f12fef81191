/* Hashes that tie saved state to the problem that it came from. */
#ifndef SG_RUNTIME_FINGERPRINT_H
#define SG_RUNTIME_FINGERPRINT_H

#include "runtime/tensor.h"

/* The most values that are read of a tensor. It is as many as cost a few microseconds. */
enum { SG_SAMPLES = 256 };

/* Each returns `hash` with something more mixed in. */
uint64_t sg_hash_word(uint64_t hash, uint64_t word);
uint64_t sg_hash_number(uint64_t hash, double value);

/* The dtype and a sample of the values of a float tensor, or nothing of an absent one. The sample
 * depends on the shape alone, so a copy with other strides has the same hash. */
uint64_t sg_hash_tensor(uint64_t hash, const sg_tensor *tensor);

/* About `count` values of one row, which is a position in all dimensions but the last. Other rows
 * are sampled in other columns. */
uint64_t sg_hash_row(uint64_t hash, const sg_tensor *tensor, int64_t row, int64_t count);

/* The fingerprint of a problem's values is 0 where context.check_values is not set. This fails if
 * forward and backward both have one, and they differ. */
sg_status sg_check_fingerprint(sg_call *call, uint64_t of_forward, uint64_t of_backward);

#endif
