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

static bool has_avx2(void) { return has_vectors(YMM_STATE, 0); }

static bool has_avx512(void) {
    return has_vectors(ZMM_STATE, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);
}

static bool has_avx_vnni(void) {
    const unsigned avx_vnni = 1U << 4; /* Some versions of cpuid.h have it wrong. */
    unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
    return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && eax >= 1 &&
           __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & avx_vnni);
}

static bool has_avx512_vnni(void) {
    unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
    return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (ecx & bit_AVX512VNNI);
}
#endif

#ifdef RDL_HAVE_NEON
static bool has_neon_dot(void) {
#if defined(HWCAP_ASIMDDP)
    return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#elif defined(__ARM_FEATURE_DOTPROD)
    return true;
#else
    return false;
#endif
}
#endif

static bool always(void) { return true; }

/* The tests of the backends that are built in. */
static const struct {
    bool (*is_supported)(void), (*has_dot_products)(void);
} backends[] = {
    [RDL_BACKEND_SCALAR] = {always, NULL},
#ifdef RDL_HAVE_AVX2
    [RDL_BACKEND_AVX2] = {has_avx2, has_avx_vnni},
#endif
#ifdef RDL_HAVE_AVX512
    [RDL_BACKEND_AVX512] = {has_avx512, has_avx512_vnni},
#endif
#ifdef RDL_HAVE_NEON
    [RDL_BACKEND_NEON] = {always, has_neon_dot},
#endif
};

enum { BUILT = sizeof backends / sizeof *backends };

bool rdl_cpu_supports(rdl_backend backend) {
    return (int)backend < BUILT && backends[backend].is_supported &&
           backends[backend].is_supported();
}

bool rdl_cpu_has_dot_products(rdl_backend backend) {
    return (int)backend < BUILT && backends[backend].has_dot_products &&
           backends[backend].has_dot_products();
}

bool rdl_cpu_is_slow_on_subnormals(void) {
#ifdef RDL_HAVE_AVX2
    static _Atomic unsigned vendor; /* A virtual machine takes microseconds to answer. */
    if (vendor == 0) {
        unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
        __get_cpuid(0, &eax, &ebx, &ecx, &edx);
        vendor = ebx;
    }
    return vendor != signature_AMD_ebx;
#else
    return false;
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
