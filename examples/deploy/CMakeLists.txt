cmake_minimum_required(VERSION 3.25)
project(deploy LANGUAGES C CXX)

if(NOT TARGET treadle::runtime)
  find_package(treadle REQUIRED)
endif()

foreach(name run_model generate)
  add_executable(${name} ${name}.c)
  target_link_libraries(${name} PRIVATE treadle::runtime_static)
endforeach()

if(TARGET treadle::compiler)
  add_executable(compile_model compile_model.cpp)
  target_compile_features(compile_model PRIVATE cxx_std_20)
  target_link_libraries(compile_model PRIVATE treadle::compiler)
endif()
