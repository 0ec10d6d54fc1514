/* rdl_grouped_matmul gives what rdl_matmul gives, whichever neighbours share their activations. */
#include <stdlib.h>
#include <string.h>

#include "packed.h"

enum { MOST_M = 530, MOST_N = 75, K = 96, ROUNDS = 150 };

static const char *const weight_texts[] = {"q4_0",  "q8_0", "int8:group=row", "uint4:group=32",
                                           "mxfp4", "e4m3", "uint8:group=row"};
static const char *const activation_texts[] = {"int8:group=32", "int8:group=row", "uint8:group=row",
                                               "int8"};

static float values[MOST_M * K], grouped[RDL_MAX_GROUPED][MOST_M * MOST_N], alone[MOST_M * MOST_N];
static rdl_scheme *weight_schemes[COUNT(weight_texts)], *schemes[COUNT(activation_texts) + 1];

typedef struct member {
    int64_t x_shape[2], w_shape[2], out_shape[2];
    rdl_tensor x, out;
    rdl_quantized weights;
    rdl_product product;
} member;

static void draw_member(uint64_t *state, const member *before, float *out, member *own) {
    static const int64_t heights[] = {0, 1, 1, 2, 7, 19, MOST_M};
    const bool shares = before && next_random(state) % 4;
    const int64_t m = shares ? before->out_shape[0] : heights[next_random(state) % COUNT(heights)];
    const int64_t n = next_random(state) % MOST_N;
    *own = (member){.x_shape = {m, K}, .w_shape = {n, K}, .out_shape = {m, n}};
    own->x = (rdl_tensor){values, RDL_FLOAT32, 2, own->x_shape, NULL};
    own->out = (rdl_tensor){out, RDL_FLOAT32, 2, own->out_shape, NULL};
    const rdl_tensor w = {values + next_random(state) % K, RDL_FLOAT32, 2, own->w_shape, NULL};
    const rdl_scheme *scheme = weight_schemes[next_random(state) % COUNT(weight_texts)];
    own->weights = allocate_packed(scheme, &w, RDL_LAYOUT_NATIVE);
    EXPECT_OK(rdl_quantize(NULL, &w, &own->weights, NULL));
    own->product = (rdl_product){sizeof own->product, &own->weights,
                                 shares ? before->product.x : &own->x, .out = &own->out};
    own->product.activations = shares && next_random(state) % 4
                                   ? before->product.activations
                                   : schemes[next_random(state) % (COUNT(activation_texts) + 1)];
    if (next_random(state) % 3 && rdl_is_worth_preparing(&own->weights, own->product.activations)) {
        const rdl_quantized prepared = allocate_packed(scheme, &w, RDL_LAYOUT_PREPARED);
        EXPECT_OK(rdl_convert_layout(NULL, &own->weights, &prepared));
        free_packed(&own->weights);
        own->weights = prepared;
    }
}

static void check_group(rdl_context *context, uint64_t *state) {
    member members[RDL_MAX_GROUPED];
    const rdl_product *products[RDL_MAX_GROUPED];
    const size_t count = 1 + next_random(state) % RDL_MAX_GROUPED;
    for (size_t i = 0; i < count; i++) {
        draw_member(state, i ? &members[i - 1] : NULL, grouped[i], &members[i]);
        products[i] = &members[i].product;
    }
    memset(grouped, UNTOUCHED, sizeof grouped);
    EXPECT_OK(rdl_grouped_matmul(context, products, count));
    for (size_t i = 0; i < count; i++) {
        members[i].out.data = memset(alone, UNTOUCHED, sizeof alone);
        EXPECT_OK(rdl_matmul(NULL, products[i]));
        EXPECT(same_bytes(alone, grouped[i], sizeof alone));
        free_packed(&members[i].weights);
    }
}

static void check_refusals(void) {
    const int64_t shape[] = {K, K};
    const rdl_tensor x = {values, RDL_FLOAT32, 2, shape, NULL};
    const rdl_tensor a = {grouped[0], RDL_FLOAT32, 2, shape, NULL};
    const rdl_tensor b = {grouped[1], RDL_FLOAT32, 2, shape, NULL};
    rdl_quantized weights = allocate_packed(weight_schemes[0], &x, RDL_LAYOUT_NATIVE);
    const rdl_product first = {sizeof first, &weights, &x, .out = &a};
    const rdl_product chained = {sizeof first, &weights, &a, .out = &b};
    memset(grouped, UNTOUCHED, sizeof grouped);
    EXPECT_OK(rdl_grouped_matmul(NULL, NULL, 0));
    EXPECT_INVALID(rdl_grouped_matmul(NULL, NULL, 1), "NULL");
    EXPECT_INVALID(rdl_grouped_matmul(NULL, (const rdl_product *[]){&first}, 9), "at most 8");
    EXPECT_INVALID(rdl_grouped_matmul(NULL, (const rdl_product *[]){&first, NULL}, 2), "NULL");
    EXPECT_INVALID(rdl_grouped_matmul(NULL, (const rdl_product *[]){&first, &first}, 2), "two");
    EXPECT_INVALID(rdl_grouped_matmul(NULL, (const rdl_product *[]){&first, &chained}, 2),
                   "overlaps x");
    EXPECT(is_untouched(grouped, sizeof grouped));
    free_packed(&weights);
}

int main(void) {
    uint64_t state = 1;
    for (size_t i = 0; i < COUNT(values); i++)
        values[i] = (float)(next_random(&state) % 2001) / 1000 - 1;
    for (size_t i = 0; i < COUNT(weight_texts); i++)
        weight_schemes[i] = parse_scheme(weight_texts[i]);
    for (size_t i = 0; i < COUNT(activation_texts); i++)
        schemes[i] = parse_scheme(activation_texts[i]);
    rdl_context *context = create_context((rdl_context_options){.num_threads = 3});
    for (int round = 0; round < ROUNDS; round++)
        check_group(context, &state);
    check_refusals();
    rdl_context_free(context);
    for (size_t i = 0; i < COUNT(weight_texts); i++)
        rdl_scheme_free(weight_schemes[i]);
    for (size_t i = 0; i < COUNT(activation_texts); i++)
        rdl_scheme_free(schemes[i]);
    return 0;
}
