#define _POSIX_C_SOURCE 200809L

#include "support.h"

#include <fenv.h>
#include <float.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "kernels/matmul/matmul.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

static _Thread_local char current_case[1024];

void set_case(const char *name) { snprintf(current_case, sizeof current_case, "%s", name); }

void fail_at(const char *file, int line, const char *what) {
    fprintf(stderr, "%s:%d: expected %s\n", file, line, what);
    if (current_case[0]) fprintf(stderr, "  in the case %s\n", current_case);
    abort(); /* Unlike an exit, this makes a fuzzer keep the input. */
}

void expect_text(const char *file, int line, const char *actual, const char *wanted) {
    if (actual && strcmp(actual, wanted) == 0) return;
    fprintf(stderr, "got: %s\n", actual ? actual : "NULL");
    fail_at(file, line, wanted);
}

static bool is_one_line(const char *text) {
    for (size_t i = 0; text[i]; i++) {
        if (text[i] < ' ' || text[i] > '~') return false;
    }
    return text[0] != '\0';
}

void expect_status(const char *file, int line, rdl_status actual, rdl_status wanted,
                   const char *part) {
    const char *message = rdl_last_error();
    if (actual == wanted && (actual == RDL_OK || (is_one_line(message) && strstr(message, part)))) {
        return;
    }
    fprintf(stderr, "got status %d for %d; the last error is: %s\n", actual, wanted, message);
    fail_at(file, line, wanted == RDL_OK ? "success" : part);
}

rdl_scheme *parse_scheme(const char *text) {
    rdl_scheme *scheme = NULL;
    set_case(text);
    EXPECT_OK(rdl_scheme_parse(text, &scheme));
    return scheme;
}

rdl_context *create_context(rdl_context_options options) {
    rdl_context *context = NULL;
    options.struct_size = sizeof options;
    EXPECT_OK(rdl_context_create(&options, &context));
    return context;
}

rdl_context *create_context_for(size_t kernel_set, rdl_context_options options) {
    const rdl_kernel_set *set = rdl_kernel_set_at(kernel_set);
    rdl_context *context = create_context(options);
    rdl_context_choose(context, set->backend, set->needs);
    return context;
}

void run_in_reverse(void *user, int count, rdl_task task, void *argument) {
    *(int *)user += count;
    for (int index = count - 1; index >= 0; index--)
        task(argument, index);
}

void run_in_child(void (*body)(void)) {
    fflush(NULL);
    const pid_t child = fork();
    EXPECT(child >= 0);
    if (child == 0) {
        /* A child that hangs must not outlive the test. */
        alarm(120);
        body();
        _Exit(EXIT_SUCCESS);
    }
    int status = 0;
    EXPECT(waitpid(child, &status, 0) == child);
    EXPECT(WIFEXITED(status) && WEXITSTATUS(status) == EXIT_SUCCESS);
}

uint32_t next_random(uint64_t *state) {
    *state = *state * UINT64_C(6364136223846793005) + 1;
    return (uint32_t)(*state >> 32);
}

void fill_values(float *values, size_t count, uint64_t seed) {
    for (size_t i = 0; i < count; i++) {
        /* One stretch in eight is tiny, so that whole groups have subnormal scales. */
        const uint32_t lowest_exponent = i / 512 % 8 == 1 ? 0 : 120;
        const uint32_t exponent = lowest_exponent + next_random(&seed) % 8;
        const uint32_t bits = (next_random(&seed) & 0x807fffff) | exponent << 23;
        memcpy(&values[i], &bits, sizeof bits);
    }
}

bool same_bytes(const void *a, const void *b, size_t size) {
    return size == 0 || memcmp(a, b, size) == 0;
}

#if defined(__x86_64__)
static const bool can_flush = true;
static void set_flush(bool flush) {
    const unsigned ftz_and_daz = 0x8040;
    _mm_setcsr((_mm_getcsr() & ~ftz_and_daz) | (flush ? ftz_and_daz : 0));
}
#elif defined(__aarch64__)
static const bool can_flush = true;
static void set_flush(bool flush) {
    const uint64_t flush_bit = UINT64_C(1) << 24;
    uint64_t fpcr;
    __asm__ volatile("mrs %0, fpcr" : "=r"(fpcr));
    __asm__ volatile("msr fpcr, %0" : : "r"((fpcr & ~flush_bit) | (flush ? flush_bit : 0)));
}
#else
static const bool can_flush = false;
static void set_flush(bool flush) { (void)flush; }
#endif

void set_float_controls(int rounding_mode, bool flush) {
    EXPECT(fesetround(rounding_mode) == 0);
    set_flush(flush);
}

/* fegetround() may read another register than the one that arithmetic obeys. */
static int observed_rounding_mode(void) {
    const volatile float most_of_a_step = 0.75f * FLT_EPSILON;
    const volatile float minus_one = -1;
    const bool positive_grows = 1 + most_of_a_step > 1;
    const bool negative_grows = minus_one - most_of_a_step < -1;
    if (positive_grows) return negative_grows ? FE_TONEAREST : FE_UPWARD;
    return negative_grows ? FE_DOWNWARD : FE_TOWARDZERO;
}

bool has_float_controls(int rounding_mode, bool flush) {
    const volatile float least_normal = FLT_MIN;
    const volatile float half = least_normal / 2;
    return observed_rounding_mode() == rounding_mode && (half == 0) == (flush && can_flush);
}
