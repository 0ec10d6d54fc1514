/* A locale with a decimal comma changes neither parsing nor printing. */
#include <locale.h>
#include <stdio.h>
#include <stdlib.h>

#include "support.h"

int main(void) {
    if (!setlocale(LC_ALL, "de_DE.UTF-8")) {
        puts("skipped: the locale de_DE.UTF-8 is not installed");
        return EXIT_SKIPPED;
    }
    rdl_scheme *scheme = parse_scheme("INT8:scale=1.250,zero_point=3");
    EXPECT_TEXT(rdl_scheme_text(scheme), "int8:scale=1.25,zero_point=3");
    rdl_scheme_free(scheme);

    char number[8];
    snprintf(number, sizeof number, "%g", 1.5);
    EXPECT_TEXT(number, "1,5");
    return EXIT_SUCCESS;
}
