cmake_minimum_required(VERSION 3.25)
project(treadle VERSION 0.1.0 LANGUAGES C CXX)

option(TREADLE_COMPILER "Build the compiler, and not only the runtime" ON)
option(TREADLE_PYTHON "Build the Python modules" ON)
option(TREADLE_TESTS "Build the C++ tests and examples" OFF)
option(TREADLE_STATIC_LLVM "Link LLVM in, so that the result does not need it installed" OFF)
set(TREADLE_SANITIZE "" CACHE STRING "Sanitizers, as for -fsanitize")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
# A RUNPATH to the system's library folder would load the wrong libstdc++ into conda's Python.
set(CMAKE_SKIP_RPATH ON)

find_program(CCACHE ccache)
if(CCACHE)
  set(CMAKE_CXX_COMPILER_LAUNCHER env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR} ${CCACHE})
endif()

include(cmake/dependencies.cmake)

# Constant folding must round as generated code does, so nothing is contracted into an FMA.
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers -ffp-contract=off)

if(TREADLE_SANITIZE)
  include(cmake/sanitizers.cmake)
endif()

set_source_files_properties(src/runtime/c_api.cpp PROPERTIES COMPILE_DEFINITIONS TREADLE_VERSION="${PROJECT_VERSION}")
if(NOT SKBUILD)
  include(cmake/libraries.cmake)
endif()
if(TREADLE_TESTS AND NOT CMAKE_CROSSCOMPILING)
  enable_testing()
  add_subdirectory(tests/runtime)
endif()
if(TREADLE_TESTS)
  add_subdirectory(tests/emulation)
endif()
if(NOT TREADLE_COMPILER)
  return()
endif()

# A layer is a folder of src/. It can include only its own headers and those of the layers that it names here.
function(treadle_layer name)
  file(GLOB sources CONFIGURE_DEPENDS src/${name}/*.cpp)
  set(root ${PROJECT_BINARY_DIR}/layers/${name})
  file(MAKE_DIRECTORY ${root})
  file(CREATE_LINK ${PROJECT_SOURCE_DIR}/src/${name} ${root}/${name} SYMBOLIC)
  add_library(layer_${name} STATIC ${sources})
  target_include_directories(layer_${name} PUBLIC ${root})
  list(TRANSFORM ARGN PREPEND layer_)
  target_link_libraries(layer_${name} PUBLIC ${ARGN})
endfunction()

treadle_layer(support)
treadle_layer(runtime support)
treadle_layer(ir support)
treadle_layer(arith ir)
treadle_layer(schedule arith)
treadle_layer(lower arith)
treadle_layer(codegen arith)
treadle_layer(graph arith)
treadle_layer(ops graph)
treadle_layer(onnx ops)
treadle_layer(kernels ops schedule)
treadle_layer(transform kernels)
treadle_layer(driver transform onnx lower codegen runtime)
treadle_layer(cli driver)

target_link_libraries(layer_support PUBLIC fmt::fmt)
target_include_directories(layer_runtime PUBLIC include)
target_link_libraries(layer_runtime PUBLIC Threads::Threads ${CMAKE_DL_LIBS})
# Of the runtime, the code generator sees only the ABI header.
configure_file(src/runtime/abi.h ${PROJECT_BINARY_DIR}/layers/abi/runtime/abi.h COPYONLY)
target_include_directories(layer_codegen PRIVATE ${PROJECT_BINARY_DIR}/layers/abi)
target_include_directories(layer_codegen SYSTEM PRIVATE ${LLVM_INCLUDE_DIRS} ${LLD_INCLUDE_DIRS})
include(cmake/llvm.cmake)

# The cache's keys hold a digest of the compiler's own sources, so that a rebuilt compiler never serves stale code.
file(GLOB_RECURSE all_sources CONFIGURE_DEPENDS src/*.h src/*.cpp)
add_custom_command(
  OUTPUT source_digest.cpp
  COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR}/src -P ${PROJECT_SOURCE_DIR}/cmake/source_digest.cmake
  DEPENDS ${all_sources} cmake/source_digest.cmake)
target_sources(layer_driver PRIVATE source_digest.cpp)

# A Python package has the command inside its module.
if(NOT SKBUILD)
  add_executable(treadle src/main.cpp)
  target_link_libraries(treadle PRIVATE layer_cli)
  install(TARGETS treadle)
  treadle_compiler_library()
endif()

if(TREADLE_PYTHON)
  add_subdirectory(python)
endif()
if(TREADLE_TESTS)
  add_subdirectory(tests/cpp)
  add_subdirectory(tests/cuda)
  add_subdirectory(tests/fuzz)
  add_subdirectory(examples/deploy)
  add_library(merge_example OBJECT examples/merge.c)
endif()
