/* The compiled kernels, from the file that the build names. */
#include "cuda/driver.h"

#ifdef RDL_FATBIN

__asm__(".pushsection .rodata\n.balign 16\nrdl_cuda_kernels:\n.incbin \"" RDL_FATBIN
        "\"\n.popsection");
extern const char rdl_cuda_kernels[] __attribute__((visibility("hidden")));

const void *rdl_cuda_fatbin(void) { return rdl_cuda_kernels; }

#else

const void *rdl_cuda_fatbin(void) { return NULL; }

#endif
