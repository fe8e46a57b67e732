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

# A wheel holds code of these libraries, so it carries their licences, as the system's packages give them.
if(SKBUILD)
  set(packages llvm-${LLVM_VERSION_MAJOR}-dev libfmt-dev libcli11-dev libprotozero-dev libxxhash-dev nlohmann-json3-dev
               opencl-c-headers libzstd-dev)
  foreach(package IN LISTS packages)
    install(FILES /usr/share/doc/${package}/copyright DESTINATION treadle/licenses RENAME ${package}.txt OPTIONAL)
  endforeach()
  file(GLOB licence ${nanobind_ROOT}/../../nanobind-*.dist-info/licenses/LICENSE)
  install(FILES ${licence} DESTINATION treadle/licenses RENAME nanobind.txt)
endif()
