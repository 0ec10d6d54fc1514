#include <inttypes.h>
#include <math.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "harness.h"

static char description[2048];
static const check_target *current_target;
static const check_kernel *current_kernel;
static bool failed;

static const int crash_signals[] = {SIGSEGV, SIGBUS, SIGILL};
static struct sigaction earlier_actions[sizeof crash_signals / sizeof *crash_signals];

static void write_line(const char *text) {
    if (write(STDOUT_FILENO, text, strlen(text)) < 0 || write(STDOUT_FILENO, "\n", 1) < 0) _exit(1);
}

/* On return the fault repeats under the earlier handler, which may be a sanitizer's. */
static void on_crash(int number) {
    write_line("CRASHED in");
    write_line(description);
    for (size_t i = 0; i < sizeof crash_signals / sizeof *crash_signals; i++) {
        if (crash_signals[i] == number) sigaction(number, &earlier_actions[i], NULL);
    }
}

void report_crashes(void) {
    const struct sigaction action = {.sa_handler = on_crash};
    for (size_t i = 0; i < sizeof crash_signals / sizeof *crash_signals; i++) {
        sigaction(crash_signals[i], &action, &earlier_actions[i]);
    }
}

const char *report_name(const check_target *target, const check_kernel *kernel) {
    static char name[128];
    snprintf(name, sizeof name, "%s/%s/%d%s", kernel->name, target->backend, target->width,
             target->features ? target->features : "");
    return name;
}

void report_begin(const check_target *target, const check_kernel *kernel, int trial,
                  int64_t count) {
    current_target = target;
    current_kernel = kernel;
    failed = false;
    description[0] = '\0';
    report_describe("%s, trial %d, count %" PRId64, report_name(target, kernel), trial, count);
}

void report_describe(const char *format, ...) {
    const size_t used = strlen(description);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(description + used, sizeof description - used, format, arguments);
    va_end(arguments);
}

void report_failure(const char *format, ...) {
    if (!failed) printf("FAILED %s\n", description);
    failed = true;
    printf("    ");
    va_list arguments;
    va_start(arguments, format);
    vprintf(format, arguments);
    va_end(arguments);
    printf("\n");
}

bool report_failed(void) { return failed; }

const char *dtype_name(rdl_dtype dtype) {
    static const char *const names[] = {"float32", "float64", "float16", "bfloat16"};
    return names[dtype];
}

bool expect_bits(const char *what, int64_t index, uint64_t actual, uint64_t expected) {
    if (actual == expected) return true;
    report_failure("%s[%" PRId64 "] is 0x%" PRIx64 ", expected 0x%" PRIx64, what, index, actual,
                   expected);
    return false;
}

bool expect_real(const char *what, int64_t index, double actual, double expected) {
    if (isnan(actual) && isnan(expected)) return true;
    if (actual == expected && !signbit(actual) == !signbit(expected)) return true;
    report_failure("%s[%" PRId64 "] is %a, expected %a", what, index, actual, expected);
    return false;
}

enum { CALLS_PER_BATCH = 16, BATCHES = 64 };

static double nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec * 1e9 + (double)now.tv_nsec;
}

timer timer_start(const char *label) { return (timer){.label = label, .best = INFINITY}; }

/* The best batch counts, since other work on the machine only ever adds time. */
bool timer_continues(timer *timing) {
    const int64_t done = timing->calls++;
    if (done % CALLS_PER_BATCH != 0) return true;
    const double now = nanoseconds();
    if (done > 0) timing->best = fmin(timing->best, now - timing->start);
    timing->start = now;
    if (done / CALLS_PER_BATCH < BATCHES) return true;
    printf("%-22s %-6s %2d %8.3f ns  %s\n", current_kernel->name, current_target->backend,
           current_target->width, timing->best / CALLS_PER_BATCH / MAX_COUNT, timing->label);
    return false;
}
