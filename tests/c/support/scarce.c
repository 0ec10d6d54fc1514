#include "scarce.h"

#include <execinfo.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_WATCHED = 8, MOST_FRAMES = 4 };

static scarcity mode;
static bool armed, printing;
static atomic_long until_failure, live, failures;
static uint64_t digest;
static struct {
    const void *bytes;
    void *before;
    size_t size;
    bool is_result;
} watched[MOST_WATCHED];
static size_t watched_count;

/* NOLINTBEGIN(bugprone-reserved-identifier) */
extern const char __executable_start[];

static void print_stack(void) {
    void *frames[MOST_FRAMES + 3];
    const int count = backtrace(frames, COUNT(frames));
    for (int i = 0; i < count; i++)
        printf("%#tx\n", (const char *)frames[i] - 1 - __executable_start);
}

static bool must_fail(void) {
    if (!armed) return false;
    const long left = until_failure--;
    if (left == 0 && printing) print_stack();
    return left == 0 || (left < 0 && mode == THE_REST_FAIL);
}

/* The linker sends the calls of the library and of the tests through these. */
#define SCARCE(name, parameters, arguments, is_new)                                                \
    void *__real_##name parameters;                                                                \
    void *__wrap_##name parameters {                                                               \
        void *memory = must_fail() ? NULL : __real_##name arguments;                               \
        live += memory && (is_new);                                                                \
        return memory;                                                                             \
    }
/* clang-format off */
SCARCE(malloc, (size_t size), (size), true)
SCARCE(calloc, (size_t count, size_t size), (count, size), true)
SCARCE(realloc, (void *old, size_t size), (old, size), !old)
SCARCE(aligned_alloc, (size_t alignment, size_t size), (alignment, size), true)
/* clang-format on */

void __real_free(void *memory);
void __wrap_free(void *memory) {
    live -= memory != NULL;
    __real_free(memory);
}
/* NOLINTEND(bugprone-reserved-identifier) */

void print_failed_sites(void) { printing = true; }

void watch(const void *bytes, size_t size) {
    if (size == 0) return;
    void *before = malloc(size);
    EXPECT(before && watched_count < MOST_WATCHED);
    watched[watched_count].bytes = bytes;
    watched[watched_count].before = memcpy(before, bytes, size);
    watched[watched_count].size = size;
    watched[watched_count++].is_result = true;
}

void watch_handle(const void *place) {
    watch(place, sizeof(void *));
    watched[watched_count - 1].is_result = false;
}

void start_turn(long turn) {
    (void)rdl_set_num_threads(NULL, 0); /* So that no earlier message can pass for the call's. */
    until_failure = turn;
    armed = mode != PLENTY;
}

bool end_turn(const char *file, int line, rdl_status status) {
    const bool failed = armed && until_failure < 0;
    armed = false;
    failures += failed;
    expect_status(file, line, status, failed ? RDL_OUT_OF_MEMORY : RDL_OK, "out of memory");
    for (size_t i = 0; i < watched_count; i++) {
        const uint8_t *bytes = watched[i].bytes;
        if (failed) {
            expect_true(file, line, same_bytes(bytes, watched[i].before, watched[i].size),
                        "a call that failed to write nothing");
            continue;
        }
        for (size_t at = 0; watched[i].is_result && at < watched[i].size; at++)
            digest = (digest ^ bytes[at]) * UINT64_C(0x100000001b3);
        free(watched[i].before);
    }
    if (!failed) watched_count = 0;
    return failed;
}

uint64_t run_under(scarcity kind, void (*work)(void)) {
    const long live_before = live;
    mode = kind;
    digest = 1;
    failures = 0;
    work();
    EXPECT(live == live_before);
    EXPECT(kind == PLENTY || failures > 0);
    return digest;
}

void run_in_scarcity(const char *name, void (*work)(void)) {
    set_case(name);
    const uint64_t wanted = run_under(PLENTY, work);
    EXPECT(run_under(ONE_FAILS, work) == wanted);
    EXPECT(run_under(THE_REST_FAIL, work) == wanted);
    fprintf(stderr, "%s: %ld allocations failed in turn\n", name, (long)failures);
}
