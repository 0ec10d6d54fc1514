# Compiler settings for every target of the project.

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_STANDARD_REQUIRED ON)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

# Results are defined operation by operation, so the compiler may neither fuse nor reorder them.
# These come after CFLAGS, and so undo a -ffast-math there.
add_compile_options(-fno-fast-math -ffp-contract=off -fno-math-errno)

add_compile_options(-Wall -Wextra -Wpedantic -Wshadow -Wconversion)
if(RDL_WERROR)
  add_compile_options(-Werror)
endif()

if(RDL_SANITIZE)
  # A stack has every caller, with its line.
  add_compile_options(-fsanitize=${RDL_SANITIZE} -fno-sanitize-recover=all -g1 -fno-omit-frame-pointer
    -fno-optimize-sibling-calls)
  add_compile_definitions(RDL_SANITIZED)
  add_link_options(-fsanitize=${RDL_SANITIZE})
endif()
