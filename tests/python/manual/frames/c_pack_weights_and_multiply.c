#include "frame.h"

int main(void) {
    float weights[] = {7, -2}, inputs[] = {127, 3}, offset = 0.5f, result = 0;
    const rdl_quantized w = packed("int4:group=row", &FLOATS(weights, 1, 2));
    const rdl_tensor x = FLOATS(inputs, 1, 2), bias = FLOATS(&offset, 1), y = FLOATS(&result, 1, 1);
#include "block.c"
    assert(status == RDL_OK && result == 7 * 127 - 2 * 3 + 0.5f);
}
