# Instruments everything with TREADLE_SANITIZE. With Clang's AddressSanitizer, it also prepares for libFuzzer.

set(CMAKE_CXX_FLAGS_RELEASE "-O1")
add_compile_options(-fsanitize=${TREADLE_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
add_link_options(-fsanitize=${TREADLE_SANITIZE})
if(CMAKE_CXX_COMPILER_ID STREQUAL Clang)
  add_compile_options(-gline-tables-only)
  if(TREADLE_SANITIZE MATCHES address)
    set(TREADLE_FUZZ ON)
    add_compile_options(-fsanitize-coverage=inline-8bit-counters,pc-table)
    # Tracing comparisons finds magic numbers, but is slow, so only the parsers do it.
    set_source_files_properties(src/onnx/reader.cpp src/onnx/registry.cpp src/runtime/format/image.cpp
                                src/runtime/format/signature.cpp src/cli/npy.cpp src/ir/parser.cpp
                                PROPERTIES COMPILE_OPTIONS -fsanitize-coverage=trace-cmp)
  endif()
endif()
