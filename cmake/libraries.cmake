# The libraries behind include/treadle, with their CMake package and pkg-config files.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

function(treadle_publish target name)
  add_library(treadle::${name} ALIAS ${target})
  set_target_properties(${target} PROPERTIES EXPORT_NAME ${name})
  target_include_directories(${target} INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                                 $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
  install(TARGETS ${target} EXPORT treadle)
endfunction()

function(treadle_shared_library target name library package description)
  set_target_properties(${target} PROPERTIES OUTPUT_NAME ${library} SOVERSION 1)
  target_link_options(${target} PRIVATE LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/treadle.map
                                        LINKER:--gc-sections LINKER:-z,nodelete)
  if(NOT TREADLE_SANITIZE)
    target_link_options(${target} PRIVATE -s)
  endif()
  treadle_publish(${target} ${name})
  file(RELATIVE_PATH to_prefix ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_PREFIX})
  configure_file(cmake/treadle.pc.in ${package}.pc @ONLY)
  install(FILES ${PROJECT_BINARY_DIR}/${package}.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
endfunction()

# Call it once the layers exist.
function(treadle_compiler_library)
  add_library(treadle_compiler SHARED src/driver/c_api.cpp)
  target_link_libraries(treadle_compiler PRIVATE layer_driver)
  treadle_shared_library(treadle_compiler compiler treadle treadle "Compiles and runs tensor programs")
endfunction()

# The runtime is one translation unit with fmt inside it, so it needs only the C and C++ libraries.
file(GLOB_RECURSE runtime_sources CONFIGURE_DEPENDS src/support/*.cpp src/runtime/*.cpp)
list(TRANSFORM runtime_sources REPLACE "${PROJECT_SOURCE_DIR}/src/(.+)" "#include \"\\1\"\n")
list(JOIN runtime_sources "" runtime_sources)
# GCC's -fwhole-program drops what the C API does not reach, once it is told which functions those are.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  file(STRINGS include/treadle/treadle.h declarations REGEX "^TREADLE_API ")
  string(REGEX MATCHALL "treadle_[a-z_]+\\(" functions "${declarations}")
  list(TRANSFORM functions REPLACE "(.+)\\(" "extern \"C\" [[gnu::externally_visible]] decltype(\\1) \\1@END@")
  list(JOIN functions "" functions)
  set(END ";\n")
  string(PREPEND runtime_sources "#include \"treadle/treadle.h\"\n${functions}")
endif()
file(CONFIGURE OUTPUT whole_runtime.cpp CONTENT "${runtime_sources}")
add_library(whole_runtime OBJECT ${PROJECT_BINARY_DIR}/whole_runtime.cpp)
target_include_directories(whole_runtime PRIVATE src include)
target_compile_definitions(whole_runtime PRIVATE FMT_HEADER_ONLY TREADLE_VERSION="${PROJECT_VERSION}")
target_compile_options(whole_runtime PRIVATE -Os
                       "$<$<CXX_COMPILER_ID:GNU>:-fwhole-program;-fno-gnu-unique;-Wno-subobject-linkage>")

add_library(treadle_runtime SHARED $<TARGET_OBJECTS:whole_runtime>)
target_link_libraries(treadle_runtime PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
treadle_shared_library(treadle_runtime runtime treadle_runtime treadle-runtime "Runs models that Treadle compiled")

# All but the C API is made local, so that nothing clashes with a program's own copy of fmt.
add_custom_command(
  OUTPUT sealed_runtime.o
  COMMAND ${CMAKE_LINKER} -r --force-group-allocation -T ${PROJECT_SOURCE_DIR}/cmake/merge-sections.ld
          $<TARGET_OBJECTS:whole_runtime> -o sealed_runtime.o
  COMMAND ${CMAKE_OBJCOPY} --wildcard --keep-global-symbol=treadle_* --strip-unneeded sealed_runtime.o
  DEPENDS whole_runtime $<TARGET_OBJECTS:whole_runtime>
  VERBATIM)
add_library(treadle_runtime_static STATIC ${PROJECT_BINARY_DIR}/sealed_runtime.o)
set_target_properties(treadle_runtime_static PROPERTIES OUTPUT_NAME treadle_runtime LINKER_LANGUAGE CXX)
target_link_libraries(treadle_runtime_static INTERFACE stdc++ m dl -pthread)
treadle_publish(treadle_runtime_static runtime_static)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/treadle)
install(DIRECTORY include/treadle TYPE INCLUDE)
install(EXPORT treadle NAMESPACE treadle:: FILE treadle-config.cmake DESTINATION ${package_folder})
write_basic_package_version_file(treadle-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/treadle-config-version.cmake DESTINATION ${package_folder})
