/* Roundel rounds tensors to narrow number formats and stores them packed.
 *
 * Conventions of the whole interface:
 *  - A call that can fail returns an rdl_status and leaves a message for rdl_last_error(). It
 *    checks its arguments before it writes, and never prints, exits or aborts.
 *  - A struct that begins with `struct_size` grows only at its end. Zero it, set `struct_size` to
 *    its sizeof, then fill in what you need: zero means the default.
 *  - Any function may be called from several threads at once, and in the child of a fork. The
 *    calling thread needs 128 KiB of free stack.
 *  - Results do not depend on the caller's rounding mode or flush-to-zero flags, which are left as
 *    they were. */
#ifndef ROUNDEL_ROUNDEL_H
#define ROUNDEL_ROUNDEL_H

#include <roundel/context.h>
#include <roundel/cuda.h>
#include <roundel/fit.h>
#include <roundel/graph.h>
#include <roundel/matmul.h>
#include <roundel/observer.h>
#include <roundel/optimizer.h>
#include <roundel/quantized.h>
#include <roundel/round.h>
#include <roundel/runner.h>
#include <roundel/scheme.h>
#include <roundel/selftest.h>
#include <roundel/status.h>
#include <roundel/tensor.h>
#include <roundel/transformer.h>

#endif
