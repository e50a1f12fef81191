/* Walk up from the lowest byte of one buffer, and down from the highest byte of the other. They
 * overlap if the two walks can meet: if the distance between those bytes is a sum of steps along
 * their dimensions, and of a few single bytes within their elements. */
#include "runtime/overlap.h"

#include <stdlib.h>

#include "base/sizes.h"

enum { MOST_TRIALS = 1 << 21 };

/* A dimension of either buffer, in bytes. */
typedef struct term {
    int64_t stride;
    int64_t steps;   /* the most that it can take */
    int64_t reach;   /* of this term and all later ones */
    int64_t divisor; /* the greatest that their strides have in common */
} term;

typedef struct search {
    term terms[2 * SG_MAX_DIMS + 1]; /* by falling stride, and then one of zeros */
    int count;
    int64_t slack; /* the bytes within the two elements */
    int64_t trials;
} search;

static void add(sg_buffers *buffers, sg_buffer buffer) {
    if (buffers->count < SG_MOST_BUFFERS) {
        buffer.owner = buffers->owner;
        buffers->each[buffers->count++] = buffer;
    }
}

void sg_add_tensor(sg_buffers *buffers, const char *name, const sg_tensor *tensor,
                   int64_t element_bytes) {
    add(buffers, (sg_buffer){.name = name, .layout = *tensor, .element_bytes = element_bytes});
}

void sg_mark_written(sg_buffers *buffers, const char *name) {
    for (int index = buffers->count - 1; index >= 0; index--) {
        if (strcmp(buffers->each[index].name, name) == 0) {
            buffers->each[index].written = true;
            return;
        }
    }
}

static sg_buffer array(const char *name, const void *data, int64_t bytes, bool written) {
    const sg_tensor layout = sg_vector(data, SG_NONE, data != NULL ? bytes : 0);
    return (sg_buffer){.name = name, .layout = layout, .element_bytes = 1, .written = written};
}

void sg_add_input(sg_buffers *buffers, const char *name, const void *data, int64_t count,
                  int64_t size) {
    add(buffers, array(name, data, sg_mul(count, size), false));
}

void sg_add_output(sg_buffers *buffers, const char *name, const void *data, int64_t count,
                   int64_t size) {
    add(buffers, array(name, data, sg_mul(count, size), true));
}

/* ---- The search ------------------------------------------------------------------------------ */

/* A buffer's lowest address, and its bytes from there to the highest. An empty one has none. */
typedef struct bounds {
    uint64_t low;
    int64_t bytes;
} bounds;

static bounds bounds_of(const sg_buffer *buffer) {
    const sg_tensor *layout = &buffer->layout;
    bounds found = {(uintptr_t)layout->data, buffer->element_bytes};
    for (int dim = 0; dim < layout->ndim; dim++) {
        if (layout->shape[dim] == 0) {
            return (bounds){0};
        }
        const int64_t reach =
            (layout->shape[dim] - 1) * layout->strides[dim] * buffer->element_bytes;
        found.low += (uint64_t)sg_min(reach, 0);
        found.bytes += llabs(reach);
    }
    return found;
}

/* Dimensions of one stride become one term. Views of one array then leave few choices. */
static void add_term(search *self, int64_t stride, int64_t steps) {
    int at = 0;
    while (self->terms[at].stride > stride) {
        at++;
    }
    if (self->terms[at].stride < stride) {
        memmove(&self->terms[at + 1], &self->terms[at], sizeof(term) * (size_t)(self->count - at));
        self->terms[at] = (term){.stride = stride};
        self->count++;
    }
    self->terms[at].steps += steps;
}

static void add_terms(search *self, const sg_buffer *buffer) {
    const sg_tensor *layout = &buffer->layout;
    for (int dim = 0; dim < layout->ndim; dim++) {
        if (layout->shape[dim] > 1 && layout->strides[dim] != 0) {
            add_term(self, llabs(layout->strides[dim]) * buffer->element_bytes,
                     layout->shape[dim] - 1);
        }
    }
    self->slack += buffer->element_bytes - 1;
}

static int64_t common_divisor(int64_t a, int64_t b) {
    while (b != 0) {
        const int64_t rest = a % b;
        a = b;
        b = rest;
    }
    return a;
}

/* Whether the terms from `first` on can cover `distance`, but for the slack. */
static bool can_cover(search *self, int first, int64_t distance) {
    if (first == self->count) {
        return distance <= self->slack;
    }
    const term *own = &self->terms[first];
    if (distance % own->divisor > self->slack) {
        return false;
    }
    const int64_t beyond_later = sg_max(distance - own[1].reach - self->slack, 0);
    const int64_t most = sg_min(distance / own->stride, own->steps);
    for (int64_t steps = sg_ceil_div(beyond_later, own->stride); steps <= most; steps++) {
        if (++self->trials > MOST_TRIALS) {
            return false;
        }
        if (can_cover(self, first + 1, distance - steps * own->stride)) {
            return true;
        }
    }
    return false;
}

bool sg_share_memory(const sg_buffer *first, const sg_buffer *second) {
    const bounds up = bounds_of(first);
    const bounds down = bounds_of(second);
    /* If the second lies wholly below the first, this wraps round to a huge number. */
    const uint64_t distance = down.low + (uint64_t)down.bytes - 1 - up.low;
    if (up.bytes == 0 || down.bytes == 0 || distance > (uint64_t)(up.bytes + down.bytes - 2)) {
        return false;
    }
    search self = {0};
    add_terms(&self, first);
    add_terms(&self, second);
    for (int at = self.count - 1; at >= 0; at--) {
        term *each = &self.terms[at];
        each->reach = each->steps * each->stride + each[1].reach;
        each->divisor = common_divisor(each->stride, each[1].divisor);
    }
    return can_cover(&self, 0, (int64_t)distance);
}
