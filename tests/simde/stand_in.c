/* A processor with AVX-512 and both kinds of VNNI. The tables that SIMDe does not emulate here,
 * which are AVX2's, are the scalar ones. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kernels/matmul/matmul.h"
#include "reached.h"

extern const rdl_kernels32 rdl_kernels32_scalar, emulated_kernels32_avx512;
extern const rdl_kernels64 rdl_kernels64_scalar;
extern const rdl_matmul_kernels rdl_matmul_scalar, emulated_matmul_avx512,
    emulated_matmul_avx512_dot, emulated_matmul_avx2_dot;

atomic_bool reached[REACHED_COUNT];

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker's names. */
bool __wrap_rdl_cpu_supports(rdl_backend backend) { return backend != RDL_BACKEND_NEON; }

rdl_features __wrap_rdl_cpu_features(rdl_backend backend) {
    return backend == RDL_BACKEND_SCALAR ? 0 : RDL_FEATURE_DOT;
}

rdl_kernels __wrap_rdl_kernels_for(rdl_backend backend) {
    return (rdl_kernels){backend == RDL_BACKEND_AVX512 ? &emulated_kernels32_avx512
                                                       : &rdl_kernels32_scalar,
                         &rdl_kernels64_scalar};
}

const rdl_matmul_kernels *__wrap_rdl_matmul_kernels_for(rdl_backend backend,
                                                        rdl_features features) {
    const bool dot_products = features & RDL_FEATURE_DOT;
    if (backend == RDL_BACKEND_AVX512)
        return dot_products ? &emulated_matmul_avx512_dot : &emulated_matmul_avx512;
    return backend == RDL_BACKEND_AVX2 && dot_products ? &emulated_matmul_avx2_dot
                                                       : &rdl_matmul_scalar;
}
/* NOLINTEND(bugprone-reserved-identifier) */

__attribute__((destructor)) static void check_reached(void) {
    static const char *const names[] = {"avx512", "avx512bw", "avx512_vnni", "avx_vnni"};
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
