#pragma once

#include <dlfcn.h>

#include "support/error.h"

namespace treadle {

/// Sets a function pointer from a library that `dlopen` returned. `library_name` is for the error if it lacks that.
template <class Function>
void find_function(void* library, const char* library_name, const char* name, Function*& function) {
  function = reinterpret_cast<Function*>(dlsym(library, name));
  if (!function) fail("{} is too old: it has no {}", library_name, name);
}

}  // namespace treadle
