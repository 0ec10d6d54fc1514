/* The tensor operations refuse bad arguments before they write. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "packed.h"

enum { ROWS = 3, COLUMNS = 64, SIZE = ROWS * COLUMNS };

static const int64_t shape[] = {ROWS, COLUMNS};
static float input[SIZE + 1];
static float output[SIZE];
static const rdl_tensor x = {input, RDL_FLOAT32, 2, shape, NULL};
static const rdl_tensor out = {output, RDL_FLOAT32, 2, shape, NULL};

static void reset(void) {
    fill_values(input, SIZE, 1);
    memset(output, UNTOUCHED, sizeof output);
}

static void test_bad_tensors(const rdl_scheme *scheme) {
    const int64_t negative[] = {ROWS, -1};
    const int64_t huge[] = {INT64_C(1) << 40, INT64_C(1) << 40};
    const int64_t transposed[] = {COLUMNS, ROWS};
    const struct {
        rdl_tensor tensor;
        const char *part;
    } rows[] = {
        {{NULL, RDL_FLOAT32, 2, shape, NULL}, "NULL"},
        {{output, RDL_FLOAT32, 2, NULL, NULL}, "NULL"},
        {{output, (rdl_dtype)9, 2, shape, NULL}, "9"},
        {{output, RDL_FLOAT32, -1, shape, NULL}, "-1"},
        {{output, RDL_FLOAT32, RDL_MAX_RANK + 1, shape, NULL}, "65"},
        {{output, RDL_FLOAT32, 2, negative, NULL}, "-1"},
        {{output, RDL_FLOAT32, 2, huge, NULL}, "2^56"},
        {{output, RDL_FLOAT32, 2, transposed, NULL}, "shape"},
        {{output, RDL_FLOAT32, 1, shape, NULL}, "shape"},
    };
    rdl_quantized packed = allocate_packed(scheme, &x, RDL_LAYOUT_NATIVE);
    rdl_difference difference = {.struct_size = sizeof difference, .noise = -1};
    for (size_t i = 0; i < COUNT(rows); i++) {
        const rdl_tensor *bad = &rows[i].tensor;
        EXPECT_INVALID(rdl_round(NULL, scheme, &x, bad, NULL), rows[i].part);
        EXPECT_INVALID(rdl_round(NULL, scheme, bad, &out, NULL), rows[i].part);
        EXPECT_INVALID(rdl_quantize(NULL, bad, &packed, NULL), rows[i].part);
        EXPECT_INVALID(rdl_dequantize(NULL, &packed, bad), rows[i].part);
        EXPECT_INVALID(rdl_compare(NULL, &x, bad, &difference), rows[i].part);
    }
    const rdl_tensor half = {output, RDL_FLOAT16, 2, shape, NULL};
    EXPECT_INVALID(rdl_round(NULL, scheme, &x, &half, NULL), "dtype");
    EXPECT(is_untouched(output, sizeof output) && is_packed_untouched(&packed));
    EXPECT(difference.noise == -1);
    free_packed(&packed);
}

static void test_null_arguments(const rdl_scheme *scheme) {
    rdl_quantized packed = allocate_packed(scheme, &x, RDL_LAYOUT_NATIVE);
    EXPECT_INVALID(rdl_round(NULL, NULL, &x, &out, NULL), "NULL");
    EXPECT_INVALID(rdl_round(NULL, scheme, NULL, &out, NULL), "NULL");
    EXPECT_INVALID(rdl_round(NULL, scheme, &x, NULL, NULL), "NULL");
    EXPECT_INVALID(rdl_quantized_sizes(NULL), "NULL");
    EXPECT_INVALID(rdl_quantize(NULL, NULL, &packed, NULL), "NULL");
    EXPECT_INVALID(rdl_quantize(NULL, &x, NULL, NULL), "NULL");
    EXPECT_INVALID(rdl_dequantize(NULL, NULL, &out), "NULL");
    EXPECT_INVALID(rdl_dequantize(NULL, &packed, NULL), "NULL");
    EXPECT_INVALID(rdl_convert_layout(NULL, NULL, &packed), "NULL");
    EXPECT_INVALID(rdl_convert_layout(NULL, &packed, NULL), "NULL");
    EXPECT_INVALID(rdl_unpack(NULL, &packed, RDL_PART_CODES, NULL, SIZE), "NULL");
    EXPECT_INVALID(rdl_pack(NULL, &packed, RDL_PART_CODES, NULL, SIZE), "NULL");
    EXPECT_INVALID(rdl_scale_shape(scheme, 2, shape, NULL, NULL), "NULL");
    EXPECT_INVALID(rdl_compare(NULL, &x, &x, NULL), "NULL");
    free_packed(&packed);
}

static void test_overlap(const rdl_scheme *scheme) {
    float before[SIZE];
    memcpy(before, input, sizeof before);
    const rdl_tensor shifted = {input + 1, RDL_FLOAT32, 2, shape, NULL};
    const rdl_tensor broadcast = {output, RDL_FLOAT32, 2, shape, (const int64_t[]){0, 4}};
    EXPECT_INVALID(rdl_round(NULL, scheme, &x, &shifted, NULL), "overlap");
    EXPECT_INVALID(rdl_round(NULL, scheme, &x, &broadcast, NULL), "overlap");

    rdl_quantized packed = allocate_packed(scheme, &x, RDL_LAYOUT_NATIVE);
    rdl_quantized aliased = packed;
    aliased.codes.data = input;
    EXPECT_INVALID(rdl_quantize(NULL, &x, &aliased, NULL), "overlap");
    EXPECT_INVALID(rdl_dequantize(NULL, &aliased, &x), "overlap");
    aliased = packed;
    aliased.scales.data = packed.codes.data;
    EXPECT_INVALID(rdl_quantize(NULL, &x, &aliased, NULL), "overlap");
    EXPECT(same_bytes(before, input, sizeof before) && is_untouched(output, sizeof output));
    EXPECT(is_packed_untouched(&packed));
    free_packed(&packed);
}

static void test_bad_descriptions(const rdl_scheme *scheme) {
    rdl_quantized packed = allocate_packed(scheme, &x, RDL_LAYOUT_NATIVE);
    rdl_quantized bad[] = {packed, packed, packed, packed, packed, packed, packed};
    bad[0].struct_size = 0;
    bad[1].scheme = NULL;
    bad[2].layout = (rdl_layout)7;
    bad[3].layout = RDL_LAYOUT_GGUF;
    bad[4].codes.size--;
    bad[5].scales.size++;
    bad[6].zero_points.data = NULL;
    for (size_t i = 0; i < COUNT(bad); i++) {
        EXPECT_INVALID(rdl_quantize(NULL, &x, &bad[i], NULL), "");
        EXPECT_INVALID(rdl_dequantize(NULL, &bad[i], &out), "");
        EXPECT_INVALID(rdl_unpack(NULL, &bad[i], RDL_PART_CODES, output, SIZE), "");
    }
    EXPECT_INVALID(rdl_unpack(NULL, &packed, RDL_PART_CODES, output, SIZE - 1), "191");
    EXPECT_INVALID(rdl_unpack(NULL, &packed, RDL_PART_OUTER_SCALES, output, 4), "outer");
    EXPECT_INVALID(rdl_unpack(NULL, &packed, (rdl_part)9, output, SIZE), "9");
    EXPECT(is_untouched(output, sizeof output) && is_packed_untouched(&packed));
    free_packed(&packed);
}

static void test_schemes_that_do_not_fit(void) {
    static const char *const texts[] = {"int8:group=axis2", "int8:group=axis-3"};
    for (size_t i = 0; i < COUNT(texts); i++) {
        rdl_scheme *scheme = parse_scheme(texts[i]);
        EXPECT_INVALID(rdl_round(NULL, scheme, &x, &out, NULL), "axis");
        rdl_scheme_free(scheme);
    }
    rdl_scheme *scheme = parse_scheme("fixed:wl=8,fl=2,clamp=false");
    rdl_quantized packed = {sizeof packed, scheme, .rank = 2, .shape = shape,
                            .codes = {output, SIZE}};
    EXPECT_INVALID(rdl_quantize(NULL, &x, &packed, NULL), "clamp=false");
    EXPECT(is_untouched(output, sizeof output));
    rdl_scheme_free(scheme);
}

static void test_unrepresentable(void) {
    rdl_scheme *scheme = parse_scheme("e2m1");
    rdl_quantized packed = allocate_packed(scheme, &x, RDL_LAYOUT_NATIVE);
    input[SIZE - 1] = NAN;
    EXPECT_FAILS(rdl_quantize(NULL, &x, &packed, NULL), RDL_UNREPRESENTABLE, "NaN");
    const uint8_t codes[SIZE] = {[SIZE - 1] = 16};
    EXPECT_FAILS(rdl_pack(NULL, &packed, RDL_PART_CODES, codes, SIZE), RDL_UNREPRESENTABLE, "16");
    EXPECT(is_packed_untouched(&packed));
    free_packed(&packed);
    rdl_scheme_free(scheme);
    reset();
}

static void test_struct_growth(void) {
    rdl_scheme *scheme = parse_scheme("e4m3:rounding=stochastic");
    float wanted[SIZE];
    const rdl_tensor reference = {wanted, RDL_FLOAT32, 2, shape, NULL};
    const rdl_round_options current = {.struct_size = sizeof current, .seed = 5};
    EXPECT_OK(rdl_round(NULL, scheme, &x, &reference, &current));

    struct {
        rdl_round_options options;
        uint64_t later;
    } newer = {.options = {.struct_size = sizeof newer, .seed = 5}, .later = 1};
    EXPECT_INVALID(rdl_round(NULL, scheme, &x, &out, &newer.options), "does not know");
    EXPECT(is_untouched(output, sizeof output));
    newer.later = 0;
    EXPECT_OK(rdl_round(NULL, scheme, &x, &out, &newer.options));
    EXPECT(same_bytes(output, wanted, sizeof wanted));

    rdl_round_options older = {offsetof(rdl_round_options, stream), .seed = 5, .stream = 9};
    EXPECT_OK(rdl_round(NULL, scheme, &x, &out, &older));
    EXPECT(same_bytes(output, wanted, sizeof wanted));
    older.struct_size = sizeof older;
    EXPECT_OK(rdl_round(NULL, scheme, &x, &out, &older));
    EXPECT(!same_bytes(output, wanted, sizeof wanted));

    rdl_difference difference = {offsetof(rdl_difference, max_error), .max_error = -1};
    EXPECT_OK(rdl_compare(NULL, &x, &out, &difference));
    EXPECT(difference.noise > 0 && difference.max_error == -1);
    rdl_scheme_free(scheme);
}

int main(void) {
    reset();
    rdl_scheme *scheme = parse_scheme("uint4:group=16");
    test_bad_tensors(scheme);
    test_null_arguments(scheme);
    test_overlap(scheme);
    test_bad_descriptions(scheme);
    rdl_scheme_free(scheme);
    test_schemes_that_do_not_fit();
    test_unrepresentable();
    test_struct_growth();
    return EXIT_SUCCESS;
}
