# These need no LLVM, so they build in a minute under ThreadSanitizer.
find_package(GTest REQUIRED)
# The libraries' own copy of the runtime keeps only the C API, and these tests also call what is behind it.
add_library(tested_runtime OBJECT ${PROJECT_BINARY_DIR}/whole_runtime.cpp)
target_include_directories(tested_runtime PRIVATE ../../src ../../include)
target_compile_definitions(tested_runtime PRIVATE $<TARGET_PROPERTY:whole_runtime,COMPILE_DEFINITIONS>)
target_compile_options(tested_runtime PRIVATE -Os $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
add_executable(runtime_tests c_api_test.cpp runtime_test.cpp thread_pool_test.cpp $<TARGET_OBJECTS:tested_runtime>)
target_include_directories(runtime_tests PRIVATE ../../src ../../include)
target_link_libraries(runtime_tests PRIVATE GTest::gmock GTest::gtest_main)
add_test(NAME runtime_tests COMMAND runtime_tests WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
