# The extension module roundel._core: one limited-API binary for every Python from 3.11 on.
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)

add_library(roundel_python MODULE
  ext/arguments.c
  ext/context.c
  ext/cuda.c
  ext/direct.c
  ext/experts.c
  ext/fit.c
  ext/graph.c
  ext/matmul.c
  ext/module.c
  ext/node.c
  ext/observer.c
  ext/optimizer.c
  ext/packed.c
  ext/quantized.c
  ext/round.c
  ext/runner.c
  ext/scheme.c
  ext/selftest.c
  ext/signals.c
  ext/tensor.c
  ext/torch.c
  ext/transformer.c)
target_compile_definitions(roundel_python PRIVATE Py_LIMITED_API=0x030B0000)
target_link_libraries(roundel_python PRIVATE roundel_static Python::Module ${CMAKE_DL_LIBS})
set_target_properties(roundel_python PROPERTIES
  OUTPUT_NAME _core
  PREFIX ""
  SUFFIX .abi3.so
  C_VISIBILITY_PRESET hidden)

# The library's own symbols stay inside, so that another libroundel in the process cannot clash.
if(APPLE)
  target_link_options(roundel_python PRIVATE LINKER:-exported_symbol,_PyInit__core)
else()
  target_link_options(roundel_python PRIVATE LINKER:--exclude-libs,ALL)
endif()

if(SKBUILD)
  install(TARGETS roundel_python LIBRARY DESTINATION roundel COMPONENT python)
else()
  set(RDL_PYTHON_PACKAGE ${CMAKE_CURRENT_SOURCE_DIR}/roundel CACHE PATH "Gets the extension")
  set_target_properties(roundel_python PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${RDL_PYTHON_PACKAGE})
endif()
