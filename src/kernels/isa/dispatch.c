#include "core/cpu.h"
#include "kernels/fit/fit.h"
#include "kernels/matmul/strips.h"
#include "kernels/transformer/transformer.h"

extern const rdl_kernels32 rdl_kernels32_scalar, rdl_kernels32_avx2, rdl_kernels32_avx512,
    rdl_kernels32_neon;
extern const rdl_kernels64 rdl_kernels64_scalar, rdl_kernels64_avx2, rdl_kernels64_neon;
extern const rdl_matmul_kernels rdl_matmul_scalar, rdl_matmul_avx2, rdl_matmul_avx2_dot,
    rdl_matmul_avx512, rdl_matmul_avx512_dot, rdl_matmul_neon, rdl_matmul_neon_dot,
    rdl_matmul_neon_i8mm;
extern const rdl_strip_kernels rdl_floats_scalar, rdl_floats_avx2, rdl_floats_avx512,
    rdl_floats_neon, rdl_bfloat16_avx512;
extern const rdl_transformer_kernels rdl_transformer_scalar, rdl_transformer_avx2,
    rdl_transformer_avx512, rdl_transformer_neon;
extern const rdl_fit_kernels rdl_fit_scalar, rdl_fit_avx2, rdl_fit_avx512, rdl_fit_neon;

/* A row for each backend that rdl_cpu_supports() can accept. */
static const struct {
    rdl_kernels values;
    const rdl_transformer_kernels *transformer;
    const rdl_fit_kernels *fit;
} backends[] = {
    [RDL_BACKEND_SCALAR] = {{&rdl_kernels32_scalar, &rdl_kernels64_scalar},
                            &rdl_transformer_scalar,
                            &rdl_fit_scalar},
#ifdef RDL_HAVE_AVX2
    [RDL_BACKEND_AVX2] = {{&rdl_kernels32_avx2, &rdl_kernels64_avx2},
                          &rdl_transformer_avx2,
                          &rdl_fit_avx2},
#endif
#ifdef RDL_HAVE_AVX512
    [RDL_BACKEND_AVX512] = {{&rdl_kernels32_avx512, &rdl_kernels64_avx2},
                            &rdl_transformer_avx512,
                            &rdl_fit_avx512},
#endif
#ifdef RDL_HAVE_NEON
    [RDL_BACKEND_NEON] = {{&rdl_kernels32_neon, &rdl_kernels64_neon},
                          &rdl_transformer_neon,
                          &rdl_fit_neon},
#endif
};

/* Each backend's first needs nothing, and its best is last. */
static const rdl_kernel_set sets[] = {
    {"scalar", RDL_BACKEND_SCALAR, 0, &rdl_matmul_scalar, &rdl_floats_scalar, NULL},
#ifdef RDL_HAVE_AVX2
    {"avx2", RDL_BACKEND_AVX2, 0, &rdl_matmul_avx2, &rdl_floats_avx2, NULL},
    {"avx2+dot", RDL_BACKEND_AVX2, RDL_FEATURE_DOT, &rdl_matmul_avx2_dot, &rdl_floats_avx2, NULL},
#endif
#ifdef RDL_HAVE_AVX512
    {"avx512", RDL_BACKEND_AVX512, 0, &rdl_matmul_avx512, &rdl_floats_avx512, NULL},
    {"avx512+dot", RDL_BACKEND_AVX512, RDL_FEATURE_DOT, &rdl_matmul_avx512_dot, &rdl_floats_avx512,
     NULL},
    {"avx512+bf16", RDL_BACKEND_AVX512, RDL_FEATURE_DOT | RDL_FEATURE_BF16, &rdl_matmul_avx512_dot,
     &rdl_floats_avx512, &rdl_bfloat16_avx512},
#endif
#ifdef RDL_HAVE_NEON
    {"neon", RDL_BACKEND_NEON, 0, &rdl_matmul_neon, &rdl_floats_neon, NULL},
    {"neon+dot", RDL_BACKEND_NEON, RDL_FEATURE_DOT, &rdl_matmul_neon_dot, &rdl_floats_neon, NULL},
    {"neon+i8mm", RDL_BACKEND_NEON, RDL_FEATURE_DOT | RDL_FEATURE_I8MM, &rdl_matmul_neon_i8mm,
     &rdl_floats_neon, NULL},
#endif
};

enum { SET_COUNT = sizeof sets / sizeof *sets };

rdl_kernels rdl_kernels_for(rdl_backend backend) { return backends[backend].values; }

const rdl_transformer_kernels *rdl_transformer_kernels_for(rdl_backend backend) {
    return backends[backend].transformer;
}

const rdl_fit_kernels *rdl_fit_kernels_for(rdl_backend backend) { return backends[backend].fit; }

const rdl_kernel_set *rdl_kernel_set_at(size_t index) {
    for (const rdl_kernel_set *set = sets; set < sets + SET_COUNT; set++) {
        if (!rdl_cpu_supports(set->backend) || set->needs & ~rdl_cpu_features(set->backend))
            continue;
        if (index-- == 0) return set;
    }
    return NULL;
}

const rdl_kernel_set *rdl_kernel_set_for(rdl_backend backend, rdl_features features) {
    const rdl_kernel_set *set = sets + SET_COUNT - 1;
    while (set > sets && (set->backend != backend || set->needs & ~features))
        set--;
    return set;
}

bool rdl_fits_narrow_lanes(const rdl_scheme *scheme, bool codes) {
    const rdl_cast *cast = &scheme->cast;
    const rdl_element *element = &cast->element;
    if (cast->random_bits > 30) return false;
    if (element->kind == RDL_ELEMENT_CODEBOOK) return true;
    if (element->kind == RDL_ELEMENT_FLOAT) {
        return element->fits_float32 && element->min_normal >= FLT_MIN &&
               element->min_normal <= FLT_MAX;
    }
    if (element->fraction_bits < -90 || element->fraction_bits > 120) return false;
    if (cast->overflow == RDL_OVERFLOW_WRAP) return element->bits <= 22;
    /* An end of the range that float32 cannot hold would be rounded into the output anyway. */
    return element->bits <= 24 || (!codes && scheme->scale == RDL_SCALE_NONE);
}

static bool rounds_like_float32(const rdl_scheme *scheme) {
    return scheme->cast.element.man == 23 && scheme->cast.element.min_normal == FLT_MIN;
}

static bool rounds_by_addition(const rdl_scheme *scheme) {
    const rdl_element *element = &scheme->cast.element;
    return element->kind == RDL_ELEMENT_FLOAT && scheme->cast.rounding == RDL_ROUND_NEAREST &&
           element->subnormals && element->man > 0 &&
           (element->man <= 21 || rounds_like_float32(scheme)) &&
           rdl_fits_narrow_lanes(scheme, false);
}

/* Rounding a float32 sum again equals rounding once if both terms have at most the target's p bits
 * and 24 >= 2p + 2 (Figueroa, 1995), or if the target is float32 itself. */
static bool needs_odd_sum(const rdl_scheme *scheme, int term_bits) {
    const int bits = scheme->cast.element.man + 1;
    return !rounds_like_float32(scheme) && (bits > 11 || term_bits > bits);
}

rdl_sum_method rdl_sum_method_for(const rdl_scheme *const schemes[RDL_ROLES], rdl_digits a,
                                  rdl_digits b) {
    const rdl_sum_method wide = {.narrow = false};
    for (int role = 0; role < RDL_ROLES; role++) {
        const bool absent = role == RDL_ROLE_PRODUCT && !schemes[role];
        if (!absent && !rounds_by_addition(schemes[role])) return wide;
    }
    const uint32_t hidden_bit = UINT32_C(1) << 23;
    int bits = 48 - __builtin_ctz(a.any_bits | hidden_bit) - __builtin_ctz(b.any_bits | hidden_bit);
    const int a_field = (int)(a.least >> 23), b_field = (int)(b.least >> 23);
    const bool underflows = a_field == 0 || b_field == 0 || a_field + b_field - 2 * 127 < -100;
    const rdl_scheme *product = schemes[RDL_ROLE_PRODUCT];
    if ((bits > 24 || underflows) && !(product && rounds_like_float32(product))) return wide;

    if (product) bits = (int)rdl_min(bits, product->cast.element.man + 1);
    const rdl_scheme *accumulator = schemes[RDL_ROLE_ACCUMULATOR];
    return (rdl_sum_method){
        .narrow = true,
        .odd_sums = needs_odd_sum(accumulator, bits),
        .odd_totals = needs_odd_sum(schemes[RDL_ROLE_TOTAL], accumulator->cast.element.man + 1)};
}
