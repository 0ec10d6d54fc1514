/* For the programs around the manual's C fragments. Each includes its fragment as "block.c". */
#ifndef RDL_TESTS_FRAME_H
#define RDL_TESTS_FRAME_H

#include <assert.h>
#include <math.h>
#include <roundel/roundel.h>
#include <stdlib.h>

#define FLOATS(values, ...)                                                                        \
    ((rdl_tensor){.data = (values),                                                                \
                  .rank = sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t),                      \
                  .shape = (int64_t[]){__VA_ARGS__}})

/* Its memory lasts until the program ends. */
static inline rdl_quantized packed(const char *text, const rdl_tensor *x) {
    rdl_scheme *scheme = NULL;
    assert(rdl_scheme_parse(text, &scheme) == RDL_OK);
    rdl_quantized q = {sizeof q, .scheme = scheme, .rank = x->rank, .shape = x->shape};
    assert(rdl_quantized_sizes(&q) == RDL_OK);
    q.codes.data = malloc(q.codes.size);
    q.scales.data = malloc(q.scales.size);
    assert(rdl_quantize(NULL, x, &q, NULL) == RDL_OK);
    return q;
}

#endif
