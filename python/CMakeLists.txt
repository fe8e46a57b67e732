execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT
                OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

# Two modules, so that a program which only loads and runs models never loads LLVM. In a wheel for Python 3.12 or
# later they use the stable ABI, so that it serves all of those.
function(treadle_module name layer)
  list(TRANSFORM ARGN PREPEND bindings/)
  nanobind_add_module(_${name} STABLE_ABI NB_DOMAIN treadle NB_SUPPRESS_WARNINGS bindings/shared.cpp ${ARGN})
  target_link_libraries(_${name} PRIVATE layer_${layer})
  target_link_options(_${name} PRIVATE LINKER:--exclude-libs,ALL)
  if(SKBUILD)
    install(TARGETS _${name} DESTINATION treadle)
  elseif(TREADLE_SANITIZE OR TREADLE_STATIC_LLVM)
    set_target_properties(_${name} PROPERTIES LIBRARY_OUTPUT_DIRECTORY treadle)
  else()
    set_target_properties(_${name} PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}/treadle)
  endif()
endfunction()

treadle_module(runtime runtime dlpack.cpp runtime.cpp)
treadle_module(compiler cli compiler.cpp fork.cpp graph.cpp ir.cpp onnx.cpp schedule.cpp tune.cpp)

# A wheel holds code of these libraries, so it carries their licences, as the system's packages give them.
if(SKBUILD)
  set(packages llvm-${LLVM_VERSION_MAJOR}-dev libfmt-dev libcli11-dev libprotozero-dev libxxhash-dev nlohmann-json3-dev
               opencl-c-headers libzstd-dev zlib1g-dev)
  foreach(package IN LISTS packages)
    install(FILES /usr/share/doc/${package}/copyright DESTINATION treadle/licenses RENAME ${package}.txt OPTIONAL)
  endforeach()
  # Those files point here for the full texts.
  foreach(text Apache-2.0 CC0-1.0)
    install(FILES /usr/share/common-licenses/${text} DESTINATION treadle/licenses RENAME ${text}.txt OPTIONAL)
  endforeach()
  # nanobind brings robin-map, whose licence is the comment at the top of its header.
  file(READ ${nanobind_ROOT}/../ext/robin_map/include/tsl/robin_map.h header)
  string(REGEX REPLACE "\n#ifndef.*" "\n" comment "${header}")
  file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/robin-map.txt "${comment}")
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/robin-map.txt DESTINATION treadle/licenses)
  file(GLOB licence ${nanobind_ROOT}/../../nanobind-*.dist-info/licenses/LICENSE)
  install(FILES ${licence} DESTINATION treadle/licenses RENAME nanobind.txt)
endif()
