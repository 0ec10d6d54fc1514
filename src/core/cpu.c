#define _GNU_SOURCE

#include "core/cpu.h"

#include <sched.h>
#include <unistd.h>

#if defined(RDL_HAVE_NEON) && defined(__linux__)
#include <sys/auxv.h>
#endif

#ifdef RDL_HAVE_AVX2
#include <cpuid.h>

/* The wide registers are usable only if the operating system saves them. */
enum { YMM_STATE = 0x06, ZMM_STATE = 0xE6 };

/* AVX2, FMA and F16C, and these further features of leaf 7. */
static bool has_vectors(unsigned state, unsigned extended) {
    const unsigned features = bit_AVX | bit_FMA | bit_F16C | bit_OSXSAVE;
    unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
    if (!__get_cpuid(1, &eax, &ebx, &ecx, &edx) || (ecx & features) != features) return false;
    __asm__ volatile("xgetbv" : "=a"(eax), "=d"(edx) : "c"(0));
    if ((eax & state) != state) return false;
    extended |= bit_AVX2;
    return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (ebx & extended) == extended;
}
#endif

bool rdl_cpu_supports(rdl_backend backend) {
#ifdef RDL_HAVE_AVX2
    if (backend == RDL_BACKEND_AVX2) return has_vectors(YMM_STATE, 0);
    if (backend == RDL_BACKEND_AVX512) {
        return has_vectors(ZMM_STATE, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);
    }
#endif
#ifdef RDL_HAVE_NEON
    if (backend == RDL_BACKEND_NEON) return true;
#endif
    return backend == RDL_BACKEND_SCALAR;
}

bool rdl_cpu_has_dot_products(rdl_backend backend) {
#ifdef RDL_HAVE_AVX2
    unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
    if (backend == RDL_BACKEND_SCALAR || !__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx))
        return false;
    if (backend == RDL_BACKEND_AVX512) return ecx & bit_AVX512VNNI;
    const unsigned avx_vnni = 1U << 4; /* Some versions of cpuid.h have it wrong. */
    return eax >= 1 && __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & avx_vnni);
#elif defined(HWCAP_ASIMDDP)
    return backend == RDL_BACKEND_NEON && (getauxval(AT_HWCAP) & HWCAP_ASIMDDP);
#elif defined(__ARM_FEATURE_DOTPROD)
    return backend == RDL_BACKEND_NEON;
#else
    return (void)backend, false;
#endif
}

static long usable_processors(void) {
#ifdef __linux__
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) return CPU_COUNT(&allowed);
#endif
    return sysconf(_SC_NPROCESSORS_ONLN);
}

int rdl_cpu_count(void) {
    const long count = usable_processors();
    if (count < 1) return 1;
    return count < RDL_MAX_THREADS ? (int)count : RDL_MAX_THREADS;
}
