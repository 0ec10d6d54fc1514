file(GLOB check_sources CONFIGURE_DEPENDS *.c)
add_executable(roundel_check ${check_sources})
target_include_directories(roundel_check PRIVATE ${PROJECT_SOURCE_DIR}/src)
# For mmap, sigaction and clock_gettime, which strict C11 hides.
target_compile_definitions(roundel_check PRIVATE _DEFAULT_SOURCE)
target_link_libraries(roundel_check PRIVATE roundel_static m)
set(RDL_CHECK_FILTER "" CACHE STRING "Under CTest, check only the kernels whose names hold this")
add_test(NAME check COMMAND roundel_check ${RDL_CHECK_FILTER})
