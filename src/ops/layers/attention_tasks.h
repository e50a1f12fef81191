/* Cuts attention into tasks. No result depends on the cut, because parts start at whole blocks of
 * queries and whole tiles of keys, and each sum is made by one part in one order.
 *
 * In forward a part is a range of one head's queries. In backward it is a whole head, unless there
 * are too few of those for the threads. Then ranges of queries make the queries' gradients, and
 * ranges of keys make the others, at the price of computing each tile's scores twice.
 *
 * A call can be cancelled only between tasks. So a long part is done in several rounds of tasks,
 * each of which takes the part's next queries. */
#ifndef SG_OPS_LAYERS_ATTENTION_TASKS_H
#define SG_OPS_LAYERS_ATTENTION_TASKS_H

#include "ops/layers/attention.h"

enum { SG_TILE_KEYS = 96 };

typedef struct sg_attention_tasks {
    int64_t count;
    int block;           /* queries in a block */
    int64_t query_parts; /* of each head */
    int64_t key_parts;   /* likewise; 0 unless backward is cut in two */
    int64_t round;       /* the most queries of a part in one round */
} sg_attention_tasks;

typedef struct sg_attention_part {
    int64_t head; /* counted over the whole batch */
    int64_t first_query;
    int64_t end_query;
    int64_t first_key;
    int64_t end_key;
    bool writes_queries; /* the output, or the queries' gradient; it then has all the keys */
    bool writes_keys;    /* their gradient and the values' */
} sg_attention_part;

sg_attention_tasks sg_cut_attention(const sg_attention_job *job, int block);

sg_attention_part sg_attention_part_of(const sg_attention_job *job, const sg_attention_tasks *tasks,
                                       int64_t index);

#endif
