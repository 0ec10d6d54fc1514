/* What the fuzz targets share: reading choices from the input, and judging a refusal. */
#ifndef RDL_TESTS_FUZZ_H
#define RDL_TESTS_FUZZ_H

#include "support.h"

/* Each target defines this. It returns whether the input got past the library's validation. */
bool try_input(void);

/* The input is read from its start. Past its end every choice is the first, a valid one. */
size_t bytes_left(void);
uint64_t take_bits(int bytes);
int64_t take(int64_t low, int64_t high); /* Both ends included. */
bool one_in(int count);
#define TAKE_FROM(array) ((array)[take(0, (int64_t)COUNT(array) - 1)])

/* Now and then these give a value near a limit of its type, or any value, in place of `usual`. */
int64_t rarely_wild(int64_t usual);
float rarely_wild_float(float usual);

/* A heap block of exactly that size, all UNTOUCHED, which lasts until the input is done. */
void *block(size_t size);

/* Random bytes, a repeated pattern, or bytes of the input. */
void fill_bytes(void *bytes, size_t size);

/* Sets a few words to other values, and may cut or extend the bytes. Returns a block. */
uint8_t *damage(const uint8_t *bytes, size_t *size);

/* Every kernel set of this machine, scalar first; NULL past the last.
 * All but the first split their work. */
rdl_context *context_at(size_t index);

/* Whether the call succeeded. If not, it must have left a message of one line. */
#define ACCEPTED(call) (forget_error(), is_accepted(__FILE__, __LINE__, call))
void forget_error(void);
bool is_accepted(const char *file, int line, rdl_status status);

#endif
