# These need no LLVM, so they build in a minute under ThreadSanitizer.
find_package(GTest REQUIRED)
add_executable(runtime_tests c_api_test.cpp runtime_test.cpp $<TARGET_OBJECTS:whole_runtime>)
target_include_directories(runtime_tests PRIVATE ../../src ../../include)
target_link_libraries(runtime_tests PRIVATE GTest::gmock GTest::gtest_main)
add_test(NAME runtime_tests COMMAND runtime_tests WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
