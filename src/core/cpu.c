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

/* The second page of leaf 7. */
static unsigned later_extensions(void) {
    unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
    const bool found = __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && eax >= 1 &&
                       __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx);
    return found ? eax : 0;
}

/* Its bits, which some versions of cpuid.h have wrong. */
enum { AVX_VNNI = 1 << 4, AVX512_BF16 = 1 << 5 };

static rdl_features avx2_features(void) {
    return later_extensions() & AVX_VNNI ? RDL_FEATURE_DOT : 0;
}

static bool is_amd(void) {
    static _Atomic unsigned vendor; /* A virtual machine takes microseconds to answer. */
    if (vendor == 0) {
        unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
        __get_cpuid(0, &eax, &ebx, &ecx, &edx);
        vendor = ebx;
    }
    return vendor == signature_AMD_ebx;
}

/* AMD's processors issue as many dot products of bfloat16 as multiply-adds of float32, and so do
 * twice the work. Intel's take longer over one than over the two that it replaces. */
static rdl_features avx512_features(void) {
    unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
    __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx);
    return (ecx & bit_AVX512VNNI ? RDL_FEATURE_DOT : 0U) |
           (later_extensions() & AVX512_BF16 && is_amd() ? RDL_FEATURE_BF16 : 0U);
}
#endif

#ifdef RDL_HAVE_NEON
static rdl_features neon_features(void) {
    rdl_features found = 0;
#if defined(__ARM_FEATURE_DOTPROD)
    found |= RDL_FEATURE_DOT;
#elif defined(HWCAP_ASIMDDP)
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) found |= RDL_FEATURE_DOT;
#endif
#if defined(__ARM_FEATURE_MATMUL_INT8)
    found |= RDL_FEATURE_I8MM;
#elif defined(HWCAP2_I8MM)
    if (getauxval(AT_HWCAP2) & HWCAP2_I8MM) found |= RDL_FEATURE_I8MM;
#endif
    return found;
}
#endif

static bool always(void) { return true; }

/* The tests of the backends that are built in. */
static const struct {
    bool (*is_supported)(void);
    rdl_features (*features)(void);
} backends[] = {
    [RDL_BACKEND_SCALAR] = {always, NULL},
#ifdef RDL_HAVE_AVX2
    [RDL_BACKEND_AVX2] = {has_avx2, avx2_features},
#endif
#ifdef RDL_HAVE_AVX512
    [RDL_BACKEND_AVX512] = {has_avx512, avx512_features},
#endif
#ifdef RDL_HAVE_NEON
    [RDL_BACKEND_NEON] = {always, neon_features},
#endif
};

enum { BUILT = sizeof backends / sizeof *backends };

bool rdl_cpu_supports(rdl_backend backend) {
    return (int)backend < BUILT && backends[backend].is_supported &&
           backends[backend].is_supported();
}

rdl_features rdl_cpu_features(rdl_backend backend) {
    return (int)backend < BUILT && backends[backend].features ? backends[backend].features() : 0;
}

bool rdl_cpu_is_slow_on_subnormals(void) {
#ifdef RDL_HAVE_AVX2
    return !is_amd();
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
