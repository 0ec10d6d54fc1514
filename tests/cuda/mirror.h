/* One block of memory in three places: for the processor's call, on the device, and fetched from
 * it. Comparing all of it checks the results and that nothing around them was written. */
#ifndef RDL_TESTS_MIRROR_H
#define RDL_TESTS_MIRROR_H

#include "support.h"

/* Skips the test if there is no device. Under the emulator, `argument` is its order, which also
 * seeds the cases. Returns that seed. */
uint64_t mirror_start(const char *argument);
bool mirror_is_emulated(void);

/* Forgets what was taken. */
void mirror_reset(void);

/* Host memory, filled with a pattern, at a multiple of 64 plus `misalignment`. */
void *mirror_take(size_t size, size_t misalignment);

/* Where the device has the same bytes. NULL stays NULL. */
void *on_device(const void *host);
rdl_tensor tensor_on_device(rdl_tensor tensor);
rdl_quantized quantized_on_device(rdl_quantized quantized);

/* Sends all that was taken, and gives a call with a dirty workspace of that size. */
rdl_cuda_call mirror_send(size_t workspace);

/* The device's bytes must now equal the host's. */
void mirror_expect_same(void);

#endif
