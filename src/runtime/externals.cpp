#include "runtime/externals.h"

#include <dlfcn.h>

#include <bit>
#include <cstring>

#include "runtime/abi.h"
#include "support/error.h"
#include "support/text.h"

namespace treadle {

Externals::Externals(const std::vector<External>& externals, std::vector<Callback> callbacks)
    : callbacks_(std::move(callbacks)) {
  callbacks_.resize(externals.size());
  for (const External& external : externals) {
    const Callback& callback = callbacks_[addresses_.size()];
    void*& address = addresses_.emplace_back();
    if (external.kind != External::Kind::Native) {
      if (!callback) fail("the model calls the Python function {}, so it runs only from Python", quote(external.name));
      continue;
    }
    void* library = dlopen(external.library.c_str(), RTLD_NOW | RTLD_LOCAL);
    if (!library) fail("cannot load the library of the C function {}: {}", quote(external.name), dlerror());
    libraries_.emplace_back(library, dlclose);
    address = dlsym(library, external.name.c_str());
    if (!address) fail("{} has no function {}", external.library, quote(external.name));
  }
}

void Externals::call_back(int64_t number, const int64_t* words, void* result) const {
  const auto dtype = static_cast<DType>(*words++);
  std::vector<CallbackArgument> arguments(*words++);
  for (CallbackArgument& argument : arguments) {
    const int64_t kind = *words++;
    argument = {{static_cast<DType>(*words++)}, kind == abi::kScalar, kind == abi::kWritableView};
    if (argument.is_scalar) {
      argument.view.data = const_cast<int64_t*>(words++);
      continue;
    }
    const int64_t rank = *words++;
    argument.view.data = std::bit_cast<void*>(*words++);
    argument.view.shape.assign(words, words + rank);
    argument.view.strides.assign(words + rank, words + (2 * rank));
    words += 2 * rank;
  }
  const uint64_t bits = callbacks_[number](arguments, dtype);
  std::memcpy(result, &bits, size_of(dtype));
}

}  // namespace treadle
