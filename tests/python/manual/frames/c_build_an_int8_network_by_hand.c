#include "frame.h"

int main(void) {
#include "block.c"
    /* The output's step is 4 / 255, and the input and the weights are rounded too. */
    assert(status == RDL_OK && fabsf(y[0] - 1.25f) < 0.04f && fabsf(y[1] - 1.75f) < 0.04f);
}
