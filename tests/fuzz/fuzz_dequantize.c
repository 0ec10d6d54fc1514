/* Every reader of a packed tensor, on any descriptor and bytes; and the way back. */
#include <string.h>

#include "descriptors.h"
#include "packed.h"

static bool dequantize_everywhere(const rdl_quantized *packed, const view *out) {
    const bool accepted = ACCEPTED(rdl_dequantize(context_at(0), packed, &out->tensor));
    EXPECT(accepted || is_untouched(out->memory, out->size));
    for (size_t i = 1; context_at(i); i++) {
        const view other = view_like(out);
        EXPECT(ACCEPTED(rdl_dequantize(context_at(i), packed, &other.tensor)) == accepted);
        EXPECT(same_bytes(other.memory, out->memory, out->size));
    }
    return accepted;
}

static void gather_rows(const rdl_quantized *packed) {
    const int64_t count = take(0, 3), height = packed->shape[0];
    int64_t *rows = block((size_t)count * sizeof *rows);
    for (int64_t i = 0; i < count; i++)
        rows[i] = rarely_wild(height > 0 ? take(0, height - 1) : 0);
    const view out = take_view(2, (int64_t[]){count, packed->shape[1]});
    const bool accepted = ACCEPTED(rdl_dequantize_rows(context_at(0), packed, rows, &out.tensor));
    EXPECT(accepted || is_untouched(out.memory, out.size));
    const view other = view_like(&out);
    EXPECT(ACCEPTED(rdl_dequantize_rows(NULL, packed, rows, &other.tensor)) == accepted);
    EXPECT(same_bytes(other.memory, out.memory, out.size));
}

static void add_everywhere(const rdl_quantized *packed, const view *total) {
    const float alpha = rarely_wild_float(-1), beta = rarely_wild_float(1);
    fill_bytes(total->memory, total->size);
    view first = *total;
    for (size_t i = 0; context_at(i); i++) {
        const view sum = view_like(total);
        memcpy(sum.memory, total->memory, sum.size);
        if (!ACCEPTED(rdl_dequantize_add(context_at(i), packed, alpha, beta, &sum.tensor)))
            EXPECT(sum.tensor.dtype != RDL_FLOAT32 &&
                   same_bytes(sum.memory, total->memory, sum.size));
        if (i == 0) first = sum;
        EXPECT(same_bytes(sum.memory, first.memory, sum.size));
    }
}

static void change_layout(const rdl_quantized *packed, const view *values) {
    rdl_quantized moved = *packed;
    moved.layout = (rdl_layout)take(0, 3);
    if (!ACCEPTED(rdl_quantized_sizes(&moved))) return;
    moved = packed_like(&moved);
    EXPECT_OK(rdl_convert_layout(NULL, packed, &moved));
    const view out = view_like(values);
    EXPECT_OK(rdl_dequantize(NULL, &moved, &out.tensor));
    EXPECT(same_bytes(out.memory, values->memory, out.size));
}

static size_t count_of(int rank, const int64_t *shape) {
    size_t count = 1;
    for (int axis = 0; axis < rank; axis++)
        count *= (size_t)shape[axis];
    return count;
}

static void unpack_and_pack(const rdl_quantized *packed) {
    rdl_scheme_info info = {.struct_size = sizeof info};
    EXPECT_OK(rdl_scheme_describe(packed->scheme, &info));
    const rdl_part part = (rdl_part)take(0, 3);
    int rank = packed->rank;
    int64_t shape[RDL_MAX_RANK], scales[RDL_MAX_RANK];
    memcpy(shape, packed->shape, (size_t)rank * sizeof *shape);
    if (part != RDL_PART_CODES &&
        !ACCEPTED(rdl_scale_shape(packed->scheme, rank, packed->shape, &rank, shape)))
        return;
    memcpy(scales, shape, sizeof scales);
    if (part == RDL_PART_OUTER_SCALES &&
        !ACCEPTED(rdl_scale_shape(info.scale_format, rank, scales, &rank, shape)))
        return;
    const bool codes = part == RDL_PART_CODES || part == RDL_PART_ZERO_POINTS;
    const size_t size = count_of(rank, shape) * (!codes || info.bits > 16 ? 4
                                                 : info.bits > 8          ? 2
                                                                          : 1);
    uint8_t *array = block(size), *other = block(size);
    if (!ACCEPTED(rdl_unpack(context_at(0), packed, part, array, size))) {
        EXPECT(part != RDL_PART_CODES && is_untouched(array, size));
        return;
    }
    EXPECT_OK(rdl_unpack(NULL, packed, part, other, size));
    EXPECT(same_bytes(array, other, size));
    if (one_in(2)) fill_bytes(array, size);
    const rdl_quantized target = packed_like(packed);
    EXPECT(ACCEPTED(rdl_pack(NULL, &target, part, array, size)) || is_packed_untouched(&target));
}

static void quantize_everywhere(const rdl_quantized *like, const view *x) {
    if (one_in(2)) fill_bytes(x->memory, x->size);
    const rdl_round_options options = {sizeof options, .offset = (uint64_t)rarely_wild(0)};
    const rdl_quantized first = packed_like(like);
    const bool accepted = ACCEPTED(rdl_quantize(context_at(0), &x->tensor, &first, &options));
    EXPECT(accepted || is_packed_untouched(&first));
    for (size_t i = 1; context_at(i); i++) {
        const rdl_quantized other = packed_like(like);
        EXPECT(ACCEPTED(rdl_quantize(context_at(i), &x->tensor, &other, &options)) == accepted);
        EXPECT(same_packed(&other, &first));
    }
    if (!accepted) return;
    const view decoded = view_like(x), rounded = view_like(x);
    EXPECT_OK(rdl_dequantize(NULL, &first, &decoded.tensor));
    EXPECT_OK(rdl_round(NULL, like->scheme, &x->tensor, &rounded.tensor, &options));
    EXPECT(same_bytes(decoded.memory, rounded.memory, x->size));
}

static bool try_scheme(const rdl_scheme *scheme) {
    static const int ranks[] = {2, 1, 2, 3, 2, 0, 4, 2};
    const int rank = one_in(64) ? (int)take(5, RDL_MAX_RANK + 1) : TAKE_FROM(ranks);
    int64_t *shape = block((size_t)rank * sizeof *shape);
    for (int axis = rank - 1; axis >= 0; axis--)
        shape[axis] = axis >= rank - 2   ? take_size()
                      : axis >= rank - 5 ? rarely_wild(take(1, 3))
                                         : 1;
    rdl_quantized packed;
    if (!take_packed(scheme, rank, shape, &packed)) return false;
    const view out = take_view(rank, shape);
    if (!dequantize_everywhere(&packed, &out)) return false;
    switch (take(0, 4)) {
    case 0: quantize_everywhere(&packed, &out); break;
    case 1: change_layout(&packed, &out); break;
    case 2: unpack_and_pack(&packed); break;
    case 3: add_everywhere(&packed, &out); break;
    default:
        if (rank == 2) gather_rows(&packed);
    }
    return true;
}

bool try_input(void) {
    rdl_scheme *scheme = take_scheme();
    const bool accepted = try_scheme(scheme);
    rdl_scheme_free(scheme);
    return accepted;
}
