#include "frame.h"
#include "model.h"

int main(void) {
#include "block.c"
    assert(!error && logits[0] != logits[1]);
}
