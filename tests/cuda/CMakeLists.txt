# Stand-ins for NVIDIA's driver and NVRTC, built against NVIDIA's headers. They run CUDA source on the CPU.
execute_process(COMMAND ${Python_EXECUTABLE} -c "import nvidia; print(*nvidia.__path__, sep=';', end='')"
                OUTPUT_VARIABLE pip_folders ERROR_QUIET)
find_path(CUDA_HEADERS nvrtc.h HINTS ${pip_folders} /usr/local/cuda PATH_SUFFIXES cu13/include include)
if(NOT CUDA_HEADERS)
  return()
endif()

add_library(cuda SHARED blocks.cpp declarations.cpp driver.cpp)
add_library(nvrtc SHARED nvrtc.cpp)
target_include_directories(cuda PRIVATE ../../src)
target_link_libraries(cuda PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
foreach(library cuda nvrtc)
  target_include_directories(${library} SYSTEM PRIVATE ${CUDA_HEADERS})
  set_target_properties(${library} PROPERTIES CXX_VISIBILITY_PRESET default)
endforeach()
set_target_properties(cuda PROPERTIES SOVERSION 1)
# With these, the folder is a whole toolkit.
file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/include ${CMAKE_CURRENT_BINARY_DIR}/include SYMBOLIC)
# Off the loader's path and with no name of its own, so that PyTorch still finds the real one.
set_target_properties(nvrtc PROPERTIES LIBRARY_OUTPUT_DIRECTORY lib SUFFIX .so.13 NO_SONAME ON)
