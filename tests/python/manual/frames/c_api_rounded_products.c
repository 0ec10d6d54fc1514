#include "frame.h"

int main(void) {
    float terms[] = {2048, 1, 1}, ones[] = {1, 1, 1}, result = 0;
    const rdl_tensor a = FLOATS(terms, 1, 3), b = FLOATS(ones, 3, 1), out = FLOATS(&result, 1, 1);
#include "block.c"
    assert(status == RDL_OK && result == 2048); /* In fp16, 2048 + 1 rounds back. */
}
