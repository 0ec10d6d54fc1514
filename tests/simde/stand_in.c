/* A processor with AVX-512, its BF16 and both kinds of VNNI. The tables that SIMDe does not emulate
 * here, which are AVX2's, are the scalar ones. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kernels/fit/fit.h"
#include "kernels/matmul/strips.h"
#include "kernels/transformer/transformer.h"
#include "reached.h"

extern const rdl_kernels32 rdl_kernels32_scalar, emulated_kernels32_avx512;
extern const rdl_kernels64 rdl_kernels64_scalar;
extern const rdl_matmul_kernels rdl_matmul_scalar, emulated_matmul_avx512,
    emulated_matmul_avx512_dot, emulated_matmul_avx2_dot;
extern const rdl_strip_kernels rdl_floats_scalar, emulated_floats_avx512, emulated_bfloat16_avx512;
extern const rdl_transformer_kernels rdl_transformer_scalar, emulated_transformer_avx512;
extern const rdl_fit_kernels rdl_fit_scalar, emulated_fit_avx512;

atomic_bool reached[REACHED_COUNT];

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker's names. */
bool __wrap_rdl_cpu_supports(rdl_backend backend) { return backend != RDL_BACKEND_NEON; }

rdl_features __wrap_rdl_cpu_features(rdl_backend backend) {
    return backend == RDL_BACKEND_SCALAR ? 0 : RDL_FEATURE_DOT | RDL_FEATURE_BF16;
}

rdl_kernels __wrap_rdl_kernels_for(rdl_backend backend) {
    return (rdl_kernels){backend == RDL_BACKEND_AVX512 ? &emulated_kernels32_avx512
                                                       : &rdl_kernels32_scalar,
                         &rdl_kernels64_scalar};
}

const rdl_kernel_set *__wrap_rdl_kernel_set_for(rdl_backend backend, rdl_features features) {
    static const rdl_kernel_set scalar = {.matmul = &rdl_matmul_scalar,
                                          .floats = &rdl_floats_scalar},
                                avx2_dot = {.matmul = &emulated_matmul_avx2_dot,
                                            .floats = &rdl_floats_scalar},
                                avx512 = {.matmul = &emulated_matmul_avx512,
                                          .floats = &emulated_floats_avx512},
                                avx512_dot = {.matmul = &emulated_matmul_avx512_dot,
                                              .floats = &emulated_floats_avx512},
                                avx512_bf16 = {.matmul = &emulated_matmul_avx512_dot,
                                               .floats = &emulated_floats_avx512,
                                               .bfloat16 = &emulated_bfloat16_avx512};
    if (backend != RDL_BACKEND_AVX512)
        return backend == RDL_BACKEND_AVX2 && features ? &avx2_dot : &scalar;
    return features & RDL_FEATURE_BF16 ? &avx512_bf16 : features ? &avx512_dot : &avx512;
}

const rdl_transformer_kernels *__wrap_rdl_transformer_kernels_for(rdl_backend backend) {
    return backend == RDL_BACKEND_AVX512 ? &emulated_transformer_avx512 : &rdl_transformer_scalar;
}

const rdl_fit_kernels *__wrap_rdl_fit_kernels_for(rdl_backend backend) {
    return backend == RDL_BACKEND_AVX512 ? &emulated_fit_avx512 : &rdl_fit_scalar;
}
/* NOLINTEND(bugprone-reserved-identifier) */

__attribute__((destructor)) static void check_reached(void) {
    static const char *const names[] = {"avx512", "avx512bw", "avx512_vnni", "avx_vnni",
                                        "avx512_bf16"};
    char found[64] = "";
    for (int set = 0; set < REACHED_COUNT; set++) {
        const size_t used = strlen(found);
        if (reached[set])
            snprintf(found + used, sizeof found - used, "%s%s", used ? "," : "", names[set]);
    }
    const char *expected = getenv("SIMDE_EXPECTED");
    printf("emulated: %s\n", found);
    if (!expected || strcmp(found, expected) == 0) return;
    printf("expected: %s\n", expected);
    fflush(stdout);
    _Exit(EXIT_FAILURE);
}
