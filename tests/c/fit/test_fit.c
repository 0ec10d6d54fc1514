/* rdl_fit's refusals, and the same bytes everywhere. The Python suite checks what it minimises. */
#include <math.h>

#include "packed.h"

enum { ROWS = 70, WIDTH = 256 };

static const int64_t shape[] = {ROWS, WIDTH}, by_columns[] = {4, INT64_C(4) * ROWS};
static float values[ROWS * WIDTH], transposed[ROWS * WIDTH], factor[WIDTH * WIDTH];
static int64_t by_groups[WIDTH], shuffled[WIDTH];
static const rdl_tensor x = {values, RDL_FLOAT32, 2, shape, NULL};

static void prepare(void) {
    uint64_t state = 1;
    for (int i = 0; i < ROWS * WIDTH; i++) {
        values[i] = (float)(next_random(&state) % 2001) / 1000 - 1;
        transposed[i % WIDTH * ROWS + i / WIDTH] = values[i];
    }
    for (int i = 0; i < WIDTH * WIDTH; i++) {
        const float drawn = (float)(next_random(&state) % 201) / 1000;
        factor[i] = i / WIDTH > i % WIDTH ? NAN : i / WIDTH == i % WIDTH ? 1 + drawn : drawn - 0.1F;
    }
    for (int i = 0; i < WIDTH; i++) {
        by_groups[i] = i ^ 101;
        shuffled[i] = i * 37 % WIDTH;
    }
}

static void check_same_bytes(const char *text, rdl_layout layout, const int64_t *order) {
    set_case(text);
    rdl_scheme *scheme = parse_scheme(text);
    const rdl_fit_options options = {sizeof options, NULL, order ? factor : NULL, order, false};
    rdl_quantized wanted = allocate_packed(scheme, &x, layout);
    EXPECT_OK(rdl_fit(NULL, &x, &wanted, &options));
    for (size_t i = 0; rdl_backend_name(i); i++) {
        rdl_context *context =
            create_context((rdl_context_options){.backend = rdl_backend_name(i), .num_threads = 3});
        const rdl_tensor strided = {transposed, RDL_FLOAT32, 2, shape, by_columns};
        rdl_quantized found = allocate_packed(scheme, &x, layout);
        EXPECT_OK(rdl_fit(context, &strided, &found, &options));
        EXPECT(same_packed(&wanted, &found));
        free_packed(&found);
        rdl_context_free(context);
    }
    free_packed(&wanted);
    rdl_scheme_free(scheme);
}

static void refuse(const char *text, rdl_fit_options options, rdl_status status, const char *part) {
    rdl_scheme *scheme = parse_scheme(text);
    rdl_quantized packed = allocate_packed(scheme, &x, RDL_LAYOUT_NATIVE);
    options.struct_size = sizeof options;
    EXPECT_FAILS(rdl_fit(NULL, &x, &packed, &options), status, part);
    EXPECT(is_packed_untouched(&packed));
    free_packed(&packed);
    rdl_scheme_free(scheme);
}

static void check_refusals(void) {
    static const float importance[WIDTH] = {1, -2};
    const rdl_fit_options none = {0}, fed = {.factor = factor, .order = shuffled};
    const rdl_status invalid = RDL_INVALID_ARGUMENT;
    refuse("int4:rounding=up", none, invalid, "does not round to nearest");
    refuse("int32", none, invalid, "beyond float32");
    refuse("q4_0", (rdl_fit_options){.importance = importance}, invalid, "importance[1] is -2");
    refuse("q4_0", (rdl_fit_options){0, importance, .factor = factor}, invalid, "both set");
    refuse("q4_0", (rdl_fit_options){.order = shuffled}, invalid, "factor is not");
    factor[3 * WIDTH + 9] = INFINITY;
    refuse("q4_0", fed, invalid, "row 3 of factor");
    shuffled[2] = shuffled[1];
    refuse("q4_0", fed, invalid, "order[2] is 37");
    values[WIDTH + 2] = NAN;
    refuse("q4_0", none, RDL_UNREPRESENTABLE, "[1, 2] is not finite");
}

int main(void) {
    prepare();
    check_same_bytes("q4_0", RDL_LAYOUT_GGUF, by_groups);
    check_same_bytes("q2_k", RDL_LAYOUT_GGUF, by_groups);
    check_same_bytes("nf4", RDL_LAYOUT_BITSANDBYTES, NULL);
    check_same_bytes("mxfp4", RDL_LAYOUT_PREPARED, shuffled);
    check_same_bytes("uint3:group=7x100", RDL_LAYOUT_NATIVE, shuffled);
    check_refusals();
    return 0;
}
