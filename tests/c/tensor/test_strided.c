/* A strided tensor gives the bits of its dense copy, at sizes that take several panels. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "packed.h"

enum { RANK = 4 };

typedef struct arrangement {
    int64_t shape[RANK];
    int order[RANK]; /* The axes in memory, from the coarsest. */
    int reversed;    /* A bit for each axis that runs backward. */
    int64_t gap;     /* Unused values after each run of the finest axis. */
} arrangement;

static const arrangement arrangements[] = {
    {{1, 1, 70, 2304}, {0, 1, 3, 2}, 0, 0},  /* Transposed, in bands. */
    {{1, 1, 531, 416}, {0, 1, 3, 2}, 0, 0},  /* With long rows in memory. */
    {{1, 2, 600, 131}, {0, 1, 3, 2}, 0, 0},  /* Several of those. */
    {{1, 1, 259, 577}, {0, 1, 3, 2}, 0, 0},  /* With edges on all sides. */
    {{1, 2, 37, 2051}, {0, 1, 3, 2}, 0, 3},  /* Rows that end within a byte of codes. */
    {{1, 1, 5, 33024}, {0, 1, 3, 2}, 0, 0},  /* Rows that halve the band. */
    {{1, 1, 2, 70000}, {0, 1, 3, 2}, 0, 0},  /* Rows longer than a panel. */
    {{1, 1, 66, 2080}, {0, 1, 3, 2}, 12, 0}, /* Backward both ways. */
    {{1, 1, 66, 2080}, {0, 1, 3, 2}, 8, 1},  /* Backward along the rows. */
    {{2, 40, 36, 56}, {0, 2, 3, 1}, 0, 0},   /* Channels last. */
    {{2, 3, 100, 224}, {0, 2, 3, 1}, 0, 0},  /* RGB. */
    {{1, 4, 9, 33}, {0, 2, 3, 1}, 0, 0},     /* RGBA. */
    {{50, 272, 3, 3}, {0, 2, 3, 1}, 0, 0},   /* A filter. */
    {{260, 3, 2, 96}, {3, 2, 1, 0}, 0, 0},   /* No two axes join. */
};

static const struct {
    const char *text;
    rdl_layout layout;
} schemes[] = {
    {"e4m3:rounding=stochastic", RDL_LAYOUT_NATIVE},
    {"bf16:rounding=stochastic,random_bits=24", RDL_LAYOUT_NATIVE},
    {"mxfp8", RDL_LAYOUT_NATIVE},
    {"mxfp6:rounding=stochastic", RDL_LAYOUT_NATIVE},
    {"nvfp4", RDL_LAYOUT_NATIVE},
    {"nf4", RDL_LAYOUT_BITSANDBYTES},
    {"q4_0", RDL_LAYOUT_GGUF},
    {"q5_1", RDL_LAYOUT_GGUF},
    {"uint3:group=axis1,scale=range", RDL_LAYOUT_NATIVE},
    {"int8:group=row", RDL_LAYOUT_NATIVE},
    {"uint4:group=20,scale=minmax", RDL_LAYOUT_NATIVE},
    {"uint3:group=axis1,scale=minmax", RDL_LAYOUT_NATIVE},
    {"int8:group=axis2,rounding=stochastic", RDL_LAYOUT_NATIVE},
    {"int6:group=axis-1", RDL_LAYOUT_NATIVE},
    {"e5m2:group=tensor,rounding=stochastic", RDL_LAYOUT_NATIVE},
    {"int4:group=tensor,scale=signed_max", RDL_LAYOUT_NATIVE},
    {"e4m3:group=16x48", RDL_LAYOUT_NATIVE},
    {"uint4:group=256,scale=range,offset_format=(e2m1)", RDL_LAYOUT_NATIVE},
};

typedef struct operand {
    rdl_tensor tensor;
    int64_t strides[RANK];
    char *memory;
    size_t bytes, size;
} operand;

/* Every byte is UNTOUCHED. */
static void lay_out(const arrangement *how, rdl_dtype dtype, operand *o) {
    o->size = dtype == RDL_FLOAT64 ? 8 : dtype == RDL_FLOAT32 ? 4 : 2;
    int64_t stride = (int64_t)o->size, origin = 0;
    for (int i = RANK - 1; i >= 0; i--) {
        const int axis = how->order[i];
        const bool reversed = how->reversed >> axis & 1;
        o->strides[axis] = reversed ? -stride : stride;
        if (reversed) origin += (how->shape[axis] - 1) * stride;
        stride *= how->shape[axis] + (i == RANK - 1 ? how->gap : 0);
    }
    o->bytes = (size_t)stride;
    o->memory = malloc(o->bytes);
    EXPECT(o->memory);
    memset(o->memory, UNTOUCHED, o->bytes);
    o->tensor = (rdl_tensor){o->memory + origin, dtype, RANK, how->shape, o->strides};
}

static void copy_values(const operand *from, const operand *to) {
    const int64_t *shape = from->tensor.shape;
    for (int64_t row = 0; row < shape[0] * shape[1] * shape[2]; row++) {
        const int64_t place[] = {row / shape[2] / shape[1], row / shape[2] % shape[1],
                                 row % shape[2]};
        const char *source = from->tensor.data;
        char *target = to->tensor.data;
        for (int axis = 0; axis < RANK - 1; axis++) {
            source += place[axis] * from->strides[axis];
            target += place[axis] * to->strides[axis];
        }
        for (int64_t i = 0; i < shape[3]; i++)
            memcpy(target + i * to->strides[3], source + i * from->strides[3], from->size);
    }
}

/* Magnitudes of which the largest comes many times, with both signs. */
static void fill(const operand *x) {
    uint64_t state = 1;
    for (size_t i = 0; i < x->bytes; i += x->size) {
        const uint32_t bits = next_random(&state);
        const double wide =
            bits % 4096 == 0 ? 64 : (double)(bits >> 8) / (1 << 20) / (1 + bits % 9);
        const double value = bits & 1 << 12 ? -wide : wide;
        const float single = (float)value;
        const char *bytes =
            x->size == 8 ? (const char *)&value : (const char *)&single + 4 - x->size;
        memcpy(x->memory + i, bytes, x->size);
    }
}

/* The same tensors, dense and arranged. */
typedef struct trial {
    operand x, wanted, out;
    operand strided_x, strided_wanted, strided_out;
} trial;

static void expect_and_clear(const operand *out, const operand *wanted) {
    EXPECT(same_bytes(out->memory, wanted->memory, out->bytes));
    memset(out->memory, UNTOUCHED, out->bytes);
}

static const rdl_round_options options = {.struct_size = sizeof options, .seed = 5, .offset = 77};

static void check_round(rdl_context *context, const rdl_scheme *scheme, const trial *t) {
    const rdl_tensor *out = &t->strided_out.tensor;
    EXPECT_OK(rdl_round(context, scheme, &t->x.tensor, &t->wanted.tensor, &options));
    copy_values(&t->wanted, &t->strided_wanted);

    EXPECT_OK(rdl_round(context, scheme, &t->strided_x.tensor, out, &options));
    expect_and_clear(&t->strided_out, &t->strided_wanted);
    EXPECT_OK(rdl_round(context, scheme, &t->x.tensor, out, &options));
    expect_and_clear(&t->strided_out, &t->strided_wanted);
    EXPECT_OK(rdl_round(context, scheme, &t->strided_x.tensor, &t->out.tensor, &options));
    expect_and_clear(&t->out, &t->wanted);
    memcpy(t->strided_out.memory, t->strided_x.memory, t->strided_x.bytes);
    EXPECT_OK(rdl_round(context, scheme, out, out, &options));
    expect_and_clear(&t->strided_out, &t->strided_wanted);
}

/* Follows check_round(), which leaves the rounded values. */
static void check_storage(rdl_context *context, const rdl_scheme *scheme, rdl_layout layout,
                          const trial *t) {
    rdl_quantized wanted = allocate_packed(scheme, &t->x.tensor, layout);
    rdl_quantized packed = allocate_packed(scheme, &t->x.tensor, layout);
    EXPECT_OK(rdl_quantize(context, &t->x.tensor, &wanted, &options));
    EXPECT_OK(rdl_quantize(context, &t->strided_x.tensor, &packed, &options));
    EXPECT(same_packed(&packed, &wanted));

    EXPECT_OK(rdl_dequantize(context, &packed, &t->strided_out.tensor));
    expect_and_clear(&t->strided_out, &t->strided_wanted);
    free_packed(&wanted);
    free_packed(&packed);
}

/* Takes every `step`th scheme from `first`. */
static void check_arrangement(rdl_context *context, size_t index, rdl_dtype dtype, size_t first,
                              size_t step) {
    const arrangement *how = &arrangements[index];
    arrangement dense = {.order = {0, 1, 2, 3}};
    memcpy(dense.shape, how->shape, sizeof dense.shape);
    trial t;
    operand *const all[] = {&t.x,           &t.wanted, &t.out, &t.strided_x, &t.strided_wanted,
                            &t.strided_out, NULL};
    for (size_t i = 0; all[i]; i++)
        lay_out(i < 3 ? &dense : how, dtype, all[i]);
    fill(&t.x);
    copy_values(&t.x, &t.strided_x);

    for (size_t i = first; i < COUNT(schemes); i += step) {
        static char name[128];
        snprintf(name, sizeof name, "%s, arrangement %zu, dtype %d", schemes[i].text, index,
                 (int)dtype);
        set_case(name);
        rdl_scheme *scheme = parse_scheme(schemes[i].text);
        const bool fits = schemes[i].layout != RDL_LAYOUT_GGUF || how->shape[3] % 32 == 0;
        check_round(context, scheme, &t);
        check_storage(context, scheme, fits ? schemes[i].layout : RDL_LAYOUT_NATIVE, &t);
        rdl_scheme_free(scheme);
    }
    for (size_t i = 0; all[i]; i++)
        free(all[i]->memory);
}

/* The search for it may run in the order of memory, but must name the first by rows. */
static void test_first_special_is_named(void) {
    operand x;
    lay_out(&arrangements[0], RDL_FLOAT32, &x);
    const float nan = NAN;
    memcpy(x.memory + 9 * x.strides[2] + 1 * x.strides[3], &nan, sizeof nan);
    memcpy(x.memory + 2 * x.strides[2] + 2000 * x.strides[3], &nan, sizeof nan);
    rdl_scheme *scheme = parse_scheme("e2m1");
    rdl_quantized packed = allocate_packed(scheme, &x.tensor, RDL_LAYOUT_NATIVE);
    EXPECT_FAILS(rdl_quantize(NULL, &x.tensor, &packed, NULL), RDL_UNREPRESENTABLE,
                 "[0, 0, 2, 2000]");
    free_packed(&packed);
    rdl_scheme_free(scheme);
    free(x.memory);
}

int main(void) {
    test_first_special_is_named();
    int tasks = 0;
    rdl_context *alone = create_context((rdl_context_options){.num_threads = 1});
    rdl_context *three = create_context((rdl_context_options){
        .num_threads = 3, .parallel_for = run_in_reverse, .parallel_for_user = &tasks});
    for (size_t i = 0; i < COUNT(arrangements); i++) {
        check_arrangement(alone, i, RDL_FLOAT32, i % 2, 2);
        check_arrangement(three, i, RDL_FLOAT32, 1 - i % 2, 2);
        check_arrangement(alone, i, RDL_BFLOAT16, i % 5, 5);
        check_arrangement(three, i, RDL_FLOAT64, i, COUNT(schemes));
    }
    EXPECT(tasks > 0);
    rdl_context_free(alone);
    rdl_context_free(three);
    return EXIT_SUCCESS;
}
