/* Matmuls of any descriptors and bytes, in each of their forms. */
#include <stdio.h>
#include <string.h>

#include "descriptors.h"
#include "packed.h"

enum { MOST_WORK = 1 << 20 };

typedef struct trial {
    rdl_scheme *schemes[3];
    int rank;
    int64_t x_shape[3], out_shape[3], weight_shape[2];
    rdl_quantized weights, quantized_x, quantized_out;
    view x, bias, out;
    size_t count;
    rdl_product product;
} trial;

/* What one call wrote. */
typedef struct result {
    rdl_status status;
    const void *bytes;
    size_t size;
} result;

/* The schemes that have kernels of their own would seldom meet by chance. */
static rdl_scheme *take_operand_scheme(void) {
    static const char *const usual[] = {"int8:group=row",
                                        "uint8",
                                        "q8_0",
                                        "q4_0",
                                        "q5_0",
                                        "q4_1",
                                        "int8:group=32",
                                        "int4:group=32",
                                        "mxfp4",
                                        "uint4:group=64",
                                        "int8",
                                        "uint8:group=row",
                                        "nf4",
                                        "e4m3:group=row",
                                        "int4:group=row",
                                        "q4_k",
                                        "q6_k",
                                        "iq4_nl"};
    return one_in(2) ? take_scheme() : parse_scheme(TAKE_FROM(usual));
}

static result multiply(rdl_context *context, const trial *t) {
    rdl_product product = t->product;
    const view out = view_like(&t->out);
    const rdl_quantized codes = packed_like(&t->quantized_out);
    result r = {RDL_OK, out.memory, out.size};
    if (product.out) product.out = &out.tensor;
    if (product.quantized_out) {
        product.quantized_out = &codes;
        r = (result){RDL_OK, codes.codes.data, codes.codes.size};
    }
    if (product.sums32) r.bytes = product.sums32 = block(r.size = 4 * t->count);
    if (product.sums64) r.bytes = product.sums64 = block(r.size = 8 * t->count);
    EXPECT(ACCEPTED(r.status = rdl_matmul(context, &product)) || is_untouched(r.bytes, r.size));
    return r;
}

static bool take_shapes(trial *t) {
    const int64_t depth = take_size(), width = take_size(), height = take_size();
    t->rank = one_in(4) ? (int)take(1, 3) : 2;
    int64_t rows = 1, work;
    for (int axis = 0; axis < t->rank - 1; axis++)
        t->x_shape[axis] = t->out_shape[axis] = axis == 0 ? height : 2;
    t->x_shape[t->rank - 1] = rarely_wild(t->weight_shape[1] = depth);
    t->out_shape[t->rank - 1] = t->weight_shape[0] = width;
    if (t->rank > 1 && __builtin_mul_overflow(height, t->rank - 1, &rows)) return false;
    if (__builtin_mul_overflow(rows, width, &work) || work > MOST_VALUES) return false;
    t->count = work > 0 ? (size_t)work : 0;
    return !__builtin_mul_overflow(work, depth, &work) && work <= MOST_WORK;
}

static bool take_input(trial *t, bool integers) {
    const int64_t form = take(integers, 2);
    if (form > 0)
        t->schemes[1] =
            integers && !one_in(4) ? parse_scheme("uint8:group=row") : take_operand_scheme();
    if (form == 2) {
        t->product.quantized_x = &t->quantized_x;
        return take_packed(t->schemes[1], t->rank, t->x_shape, &t->quantized_x);
    }
    t->x = take_view(t->rank, t->x_shape);
    fill_bytes(t->x.memory, t->x.size);
    /* Without their top exponent bit, values are finite and so are their products. */
    const uint8_t mask = one_in(4) ? 0xff : 0xbf;
    for (size_t i = 0; i < t->x.size; i++)
        t->x.memory[i] &= mask;
    t->product.x = &t->x.tensor;
    t->product.activations = t->schemes[1];
    return true;
}

static bool take_output(trial *t, int64_t form) {
    static const char *const narrow[] = {"int8:scale=0.1", "uint8:scale=0.5,zero_point=7", "e4m3"};
    static int64_t marker;
    t->out = take_view(t->rank, t->out_shape);
    if (form < 6 ? one_in(2) : one_in(64)) {
        t->bias = take_view(1, t->weight_shape);
        fill_bytes(t->bias.memory, t->bias.size);
        t->product.bias = &t->bias.tensor;
        t->product.function = (rdl_activation_function)rarely_wild(take(0, 2));
    }
    if (form < 5) t->product.out = &t->out.tensor;
    if (form == 6) t->product.sums32 = (int32_t *)&marker;
    if (form == 7) t->product.sums64 = &marker;
    if (form != 5) return true;
    t->schemes[2] = one_in(4) ? take_scheme() : parse_scheme(TAKE_FROM(narrow));
    t->product.quantized_out = &t->quantized_out;
    return take_packed(t->schemes[2], t->rank, t->out_shape, &t->quantized_out);
}

static bool try_matmul(trial *t) {
    const int64_t form = take(0, 7);
    t->schemes[0] =
        form >= 6 && !one_in(2) ? parse_scheme("int8:group=row") : take_operand_scheme();
    t->product = (rdl_product){sizeof t->product, .weights = &t->weights};
    if (!take_shapes(t) || !take_packed(t->schemes[0], 2, t->weight_shape, &t->weights) ||
        !take_input(t, form >= 6) || !take_output(t, form))
        return false;
    char name[1024] = "";
    for (size_t i = 0; i < COUNT(t->schemes); i++) {
        snprintf(name + strlen(name), sizeof name - strlen(name), "%s; ",
                 t->schemes[i] ? rdl_scheme_text(t->schemes[i]) : "none");
    }
    set_case(name);
    const result first = multiply(context_at(0), t);
    for (size_t i = 1; context_at(i); i++) {
        const result other = multiply(context_at(i), t);
        EXPECT((other.status == RDL_INVALID_ARGUMENT) == (first.status == RDL_INVALID_ARGUMENT));
        /* Float activations may be summed in another order, and so overflow to a NaN or not. */
        if (!t->schemes[1]) continue;
        EXPECT(other.status == first.status && same_bytes(other.bytes, first.bytes, first.size));
    }
    return first.status != RDL_INVALID_ARGUMENT;
}

bool try_input(void) {
    trial t = {0};
    const bool accepted = try_matmul(&t);
    for (size_t i = 0; i < COUNT(t.schemes); i++)
        rdl_scheme_free(t.schemes[i]);
    return accepted;
}
