#define LANE_BITS 32
#include "lanes/dot_avx512.h"

#include "kernels/isa/matmul_table.h"

const rdl_product_kernels rdl_products_avx512 = PRODUCT_TABLE;
