/* What the C tests share. A failed expectation prints its place and ends the program. */
#ifndef RDL_TESTS_SUPPORT_H
#define RDL_TESTS_SUPPORT_H

#include <roundel/roundel.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))

#define EXPECT(condition) expect_true(__FILE__, __LINE__, (condition), #condition)
#define EXPECT_TEXT(actual, wanted) expect_text(__FILE__, __LINE__, actual, wanted)
#define EXPECT_OK(call) expect_status(__FILE__, __LINE__, call, RDL_OK, "")
/* The message must be one printable line that holds `part`. */
#define EXPECT_FAILS(call, status, part) expect_status(__FILE__, __LINE__, call, status, part)
#define EXPECT_INVALID(call, part) EXPECT_FAILS(call, RDL_INVALID_ARGUMENT, part)

enum { EXIT_SKIPPED = 77 };

_Noreturn void fail_at(const char *file, int line, const char *what);

static inline void expect_true(const char *file, int line, bool holds, const char *condition) {
    if (!holds) fail_at(file, line, condition);
}

void expect_text(const char *file, int line, const char *actual, const char *wanted);
void expect_status(const char *file, int line, rdl_status actual, rdl_status wanted,
                   const char *part);

/* Names the case that this thread is on, for the report of a failure. */
void set_case(const char *name);

/* These fail the test rather than return NULL. */
rdl_scheme *parse_scheme(const char *text);
rdl_context *create_context(rdl_context_options options);
/* One that runs rdl_kernel_set_at(kernel_set). */
rdl_context *create_context_for(size_t kernel_set, rdl_context_options options);

/* An rdl_parallel_for that runs the tasks backwards. `user` is an int that counts them. */
void run_in_reverse(void *user, int count, rdl_task task, void *argument);

/* Runs `body` in a forked child, which must then exit cleanly. */
void run_in_child(void (*body)(void));

/* Seeded by the initial `*state`. */
uint32_t next_random(uint64_t *state);

/* Finite values of both signs and many magnitudes, subnormals among them. */
void fill_values(float *values, size_t count, uint64_t seed);

bool same_bytes(const void *a, const void *b, size_t size);

/* Sets the rounding mode, and flush-to-zero where the processor has it. */
void set_float_controls(int rounding_mode, bool flush);

/* Whether arithmetic on this thread behaves as after set_float_controls(). */
bool has_float_controls(int rounding_mode, bool flush);

#endif
