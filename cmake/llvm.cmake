# Links the code generator with LLVM and lld.

if(NOT TREADLE_STATIC_LLVM)
  target_link_libraries(layer_codegen PRIVATE lldELF lldCommon LLVM)
  return()
endif()

set(components X86CodeGen X86AsmParser AArch64CodeGen AArch64AsmParser LTO Option Passes)
if(TARGET LLVMDTLTO)
  list(APPEND components DTLTO)
endif()
list(TRANSFORM components PREPEND LLVM)
# lld's own targets would bring in the shared LLVM, so only their files are named.
target_link_libraries(layer_codegen PRIVATE $<TARGET_FILE:lldELF> $<TARGET_FILE:lldCommon> ${components})

# lld initialises every back end that LLVM was built with. Empty functions stand in for those that are left out.
set(others ${LLVM_TARGETS_TO_BUILD})
list(REMOVE_ITEM others X86 AArch64)
set(stubs "")
foreach(target IN LISTS others)
  foreach(part TargetInfo Target TargetMC AsmPrinter AsmParser)
    string(APPEND stubs "void LLVMInitialize${target}${part}(void) {}\n")
  endforeach()
endforeach()
file(CONFIGURE OUTPUT absent_back_ends.c CONTENT "${stubs}")
add_library(absent_back_ends STATIC ${PROJECT_BINARY_DIR}/absent_back_ends.c)
target_link_libraries(layer_codegen PRIVATE absent_back_ends)
