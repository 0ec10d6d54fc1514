#include "frame.h"

int main(void) {
    float weight = 0, gradient = 1, zero = 0;
    const rdl_tensor w = FLOATS(&weight, 1), g = FLOATS(&gradient, 1), zeros = FLOATS(&zero, 1);
    const char *state = "e4m3:group=flat256,rounding=stochastic";
    const rdl_quantized m = packed(state, &zeros), v = packed(state, &zeros);
    const int64_t t = 1;
#include "block.c"
    /* Adam's first step is the learning rate, but for a few roundings to float32. */
    assert(status == RDL_OK && fabsf(weight + 1e-3f) < 1e-9f);
}
