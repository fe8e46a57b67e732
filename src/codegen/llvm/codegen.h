#pragma once

// From lowered kernels to machine code. Nothing outside this folder sees LLVM.

#include <set>
#include <span>

#include "ir/stmt.h"
#include "target/target.h"

namespace treadle {

enum class CodeFormat : uint8_t { Object, Assembly, Llvm };

/// Compiles one lowered kernel. Threads may call it at once.
///
/// The kernel becomes a function of its name that takes the runtime's context, its scalars and a pointer per buffer,
/// and returns a status. Only a kernel named `abi::kEntryName` is visible outside the library that it is linked into.
std::string generate_code(const Kernel& kernel, const Target& target, CodeFormat format = CodeFormat::Object);

/// What a kernel needs of the CPU beyond the target's own instruction set, by LLVM's names.
std::set<std::string> features_needed(const Kernel& kernel, const Target& target);

/// Links objects into the bytes of a shared object.
std::string link(std::span<const std::string> objects, const Target& target);

/// The version of the LLVM library in use.
std::string llvm_version();

}  // namespace treadle
