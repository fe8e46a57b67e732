execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT
                OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

# Two modules, so that a program which only loads and runs models never loads LLVM.
function(treadle_module name layer)
  list(TRANSFORM ARGN PREPEND bindings/)
  nanobind_add_module(_${name} NB_DOMAIN treadle NB_SUPPRESS_WARNINGS bindings/shared.cpp ${ARGN})
  target_link_libraries(_${name} PRIVATE layer_${layer})
  target_link_options(_${name} PRIVATE LINKER:--exclude-libs,ALL)
  if(SKBUILD)
    install(TARGETS _${name} DESTINATION treadle)
  elseif(TREADLE_SANITIZE)
    set_target_properties(_${name} PROPERTIES LIBRARY_OUTPUT_DIRECTORY treadle)
  else()
    set_target_properties(_${name} PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}/treadle)
  endif()
endfunction()

treadle_module(runtime runtime dlpack.cpp runtime.cpp)
treadle_module(compiler cli compiler.cpp graph.cpp ir.cpp onnx.cpp schedule.cpp tune.cpp)
