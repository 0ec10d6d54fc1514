#include "matmul_reference.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* Groups as tiles, or as runs of `flat` values. */
typedef struct tiling {
    int64_t height, width, flat;
} tiling;

static tiling tiling_of(const char *group, int64_t rows, int64_t depth) {
    if (!group || strcmp(group, "tensor") == 0) return (tiling){rows, depth, 0};
    if (strcmp(group, "row") == 0 || strcmp(group, "axis0") == 0) return (tiling){1, depth, 0};
    if (strcmp(group, "axis1") == 0) return (tiling){rows, 1, 0};
    if (strncmp(group, "flat", 4) == 0) return (tiling){1, 1, strtol(group + 4, NULL, 10)};
    char *rest;
    const int64_t first = strtol(group, &rest, 10);
    return *rest ? (tiling){first, strtol(rest + 1, NULL, 10), 0} : (tiling){1, first, 0};
}

static int64_t group_of(tiling tiles, int64_t depth, int64_t index) {
    if (tiles.flat) return index / tiles.flat;
    const int64_t across = (depth + tiles.width - 1) / tiles.width;
    return index / depth / tiles.height * across + index % depth / tiles.width;
}

static void *allocate(int64_t count, size_t size) {
    void *memory = calloc((size_t)count, size);
    EXPECT(memory != NULL);
    return memory;
}

static bool is_e2m1(const rdl_scheme_info *info) {
    return strcmp(info->kind, "float") == 0 && info->bits == 4 && info->max == 6;
}

static bool is_integer(const rdl_scheme_info *info) {
    if (strcmp(info->kind, "float") == 0) return is_e2m1(info);
    return strcmp(info->kind, "codebook") != 0 && info->bits <= 8 && !info->offset_format;
}

/* GGUF's types that are no plain integers in groups of 32. */
static bool has_own_block_formula(const rdl_scheme_info *info, int64_t depth) {
    const char *type = info->gguf_type;
    return type && (strstr(type, "_k") || strstr(type, "_1") || strstr(type, "iq4")) &&
           depth % 32 == 0;
}

static int integer_of(const rdl_scheme_info *info, uint8_t code) {
    static const int halves[] = {0, 1, 2, 3, 4, 6, 8, 12};
    if (is_e2m1(info)) return code & 8 ? -halves[code & 7] : halves[code];
    return info->signed_codes && code >= 128 ? code - 256 : code;
}

static void read_integers(const rdl_quantized *quantized, const rdl_scheme_info *info, tiling tiles,
                          plain_operand *operand) {
    const int64_t count = operand->rows * operand->depth;
    const int64_t groups = group_of(tiles, operand->depth, count - 1) + 1;
    uint8_t *codes = allocate(count, 1), *zeros = allocate(groups, 1);
    float *scales = allocate(groups, sizeof *scales);
    scales[0] = 1;
    EXPECT_OK(rdl_unpack(NULL, quantized, RDL_PART_CODES, codes, (size_t)count));
    if (info->scale)
        EXPECT_OK(rdl_unpack(NULL, quantized, RDL_PART_SCALES, scales, 4 * (size_t)groups));
    if (info->has_zero_point)
        EXPECT_OK(rdl_unpack(NULL, quantized, RDL_PART_ZERO_POINTS, zeros, (size_t)groups));
    if (info->offset_format) {
        operand->offsets = allocate(groups, sizeof *operand->offsets);
        EXPECT_OK(
            rdl_unpack(NULL, quantized, RDL_PART_OFFSETS, operand->offsets, 4 * (size_t)groups));
    }
    const float *table = rdl_scheme_table(quantized->scheme, NULL);
    operand->integers = allocate(count, sizeof *operand->integers);
    operand->scales = allocate(count, sizeof *operand->scales);
    for (int64_t i = 0; i < count; i++) {
        const int64_t group = group_of(tiles, operand->depth, i);
        operand->integers[i] = integer_of(info, codes[i]) - integer_of(info, zeros[group]);
        if (table) operand->integers[i] = (int)table[codes[i]];
        operand->scales[i] = scales[group] * (float)info->min_positive;
    }
    free(codes);
    free(zeros);
    free(scales);
}

plain_operand read_operand(const rdl_quantized *quantized) {
    const int64_t rows = quantized->shape[0], depth = quantized->shape[1];
    plain_operand operand = {rows, depth, .values = allocate(rows * depth, sizeof(float))};
    const rdl_tensor values = {operand.values, RDL_FLOAT32, 2, quantized->shape, NULL};
    EXPECT_OK(rdl_dequantize(NULL, quantized, &values));
    rdl_scheme_info info = {.struct_size = sizeof info};
    EXPECT_OK(rdl_scheme_describe(quantized->scheme, &info));
    if (has_own_block_formula(&info, depth)) operand.gguf_group = info.group_length;
    if (!is_integer(&info) && !operand.gguf_group) return operand;

    const tiling tiles = tiling_of(info.group, rows, depth);
    read_integers(quantized, &info, tiles, &operand);
    if (!is_integer(&info)) return operand;
    operand.offset = info.has_zero_point || (strcmp(info.kind, "uint") == 0 && info.bits == 8);
    if (info.group && strcmp(info.group, "axis1") == 0) return operand;
    operand.by_rows = tiles.flat ? tiles.flat % depth == 0 : tiles.width >= depth;
    operand.by_blocks =
        operand.by_rows ||
        (tiles.flat ? tiles.flat % 32 == 0 && depth % tiles.flat == 0 : tiles.width % 32 == 0);
    return operand;
}

void free_operand(plain_operand *operand) {
    free(operand->values);
    free(operand->integers);
    free(operand->scales);
    free(operand->offsets);
}

int64_t exact_sum(const plain_operand *x, int64_t i, const plain_operand *w, int64_t j,
                  int64_t begin, int64_t end) {
    int64_t sum = 0;
    for (int64_t k = begin; k < end; k++)
        sum += (int64_t)x->integers[i * x->depth + k] * w->integers[j * w->depth + k];
    return sum;
}

static float scaled_sum(const plain_operand *x, int64_t i, const plain_operand *w, int64_t j,
                        int64_t begin, int64_t end) {
    const float sum = (float)exact_sum(x, i, w, j, begin, end);
    return sum * w->scales[j * w->depth + begin] * x->scales[i * x->depth + begin];
}

static float gguf_term(const plain_operand *x, int64_t i, const plain_operand *w, int64_t j,
                       int64_t begin) {
    float term = 0;
    for (int64_t k = begin; k < begin + 32; k += w->gguf_group) {
        const int64_t place = j * w->depth + k;
        term = fmaf((float)exact_sum(x, i, w, j, k, k + w->gguf_group), w->scales[place], term);
        int sum = 0;
        for (int64_t at = k; at < k + w->gguf_group; at++)
            sum += x->integers[i * x->depth + at];
        if (w->offsets) term = fmaf((float)-sum, w->offsets[place / w->gguf_group], term);
    }
    return term * x->scales[i * x->depth + begin];
}

float ordered_sum(const plain_operand *x, int64_t i, const plain_operand *w, int64_t j) {
    const int64_t depth = x->depth;
    if (x->by_rows && w->by_rows) return scaled_sum(x, i, w, j, 0, depth);
    float sum = 0;
    if (x->by_blocks && w->gguf_group && !x->offset) {
        for (int64_t k = 0; k < depth; k += 32)
            sum += gguf_term(x, i, w, j, k);
        return sum;
    }
    if (x->by_blocks && w->by_blocks && !x->offset) {
        for (int64_t k = 0; k < depth; k += 32)
            sum += scaled_sum(x, i, w, j, k, k + 32 < depth ? k + 32 : depth);
        return sum;
    }
    for (int64_t k = 0; k < depth; k++)
        sum = fmaf(x->values[i * depth + k], w->values[j * depth + k], sum);
    return sum;
}

bool is_within_bound(float sum, const float *x, const float *w, int64_t depth) {
    double wanted = 0, size = 0;
    for (int64_t k = 0; k < depth; k++) {
        wanted += (double)x[k] * w[k];
        size += fabs((double)x[k] * w[k]);
    }
    if (isnan(wanted)) return isnan(sum);
    if (isinf(wanted)) return sum == wanted;
    /* The documented bound bars underflow, where each rounding may lose half the least float. */
    return fabs(sum - wanted) <= (double)(depth + 4) * (0x1p-24 * size + 0x1p-150);
}

float apply_function(rdl_activation_function function, float x) {
    if (function == RDL_FUNCTION_NONE || isnan(x)) return x;
    if (x <= 0) return 0;
    return function == RDL_FUNCTION_RELU6 && x > 6 ? 6 : x;
}
