#include "runtime/threads/affinity.h"

#include <dlfcn.h>
#include <link.h>
#include <sched.h>

#include <algorithm>
#include <memory>

#include "support/file.h"
#include "support/fork_guard.h"

namespace treadle {
namespace {

using Mask = cpu_set_t[8];

std::vector<int> cpus_of_this_thread() {
  Mask mask = {};
  std::vector<int> cpus;
  if (sched_getaffinity(0, sizeof mask, mask) != 0) return cpus;
  for (size_t cpu = 0; cpu < 8 * sizeof mask; ++cpu) {
    if (CPU_ISSET_S(cpu, sizeof mask, mask)) cpus.push_back(static_cast<int>(cpu));
  }
  return cpus;
}

/// The paths of those that are loaded. Wheels bring their own copies, with suffixes on their names.
std::vector<std::string> openmp_libraries() {
  std::vector<std::string> paths;
  const auto note = [](dl_phdr_info* library, size_t, void* found) {
    const std::string_view path = library->dlpi_name;
    for (const char* name : {"/libgomp", "/libiomp", "/libomp"}) {
      if (path.find(name) != std::string_view::npos) static_cast<std::vector<std::string>*>(found)->emplace_back(path);
    }
    return 0;
  };
  dl_iterate_phdr(note, &paths);
  return paths;
}

/// The CPUs of each place, in order. OpenMP makes its places from the CPUs that the process had before any binding.
std::vector<std::vector<int>> places_of(const std::string& path) {
  const std::unique_ptr<void, int (*)(void*)> library(dlopen(path.c_str(), RTLD_LAZY | RTLD_NOLOAD), dlclose);
  if (!library) return {};
  const auto count = reinterpret_cast<int (*)()>(dlsym(library.get(), "omp_get_num_places"));
  const auto size = reinterpret_cast<int (*)(int)>(dlsym(library.get(), "omp_get_place_num_procs"));
  const auto list = reinterpret_cast<void (*)(int, int*)>(dlsym(library.get(), "omp_get_place_proc_ids"));
  std::vector<std::vector<int>> places;
  for (int place = 0; count && size && list && place < count(); ++place) {
    list(place, places.emplace_back(size(place)).data());
    std::ranges::sort(places.back());
  }
  return places;
}

}  // namespace

std::vector<int> allowed_cpus() {
  std::vector<int> cpus = cpus_of_this_thread();
  constexpr const char* kBindings[] = {"OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"};
  if (std::ranges::all_of(kBindings, [](const char* name) { return environment(name).empty(); })) return cpus;
  const ForkGuard guard;
  // A second library finds the thread bound already, and so has only one place.
  std::vector<int> widest = cpus;
  for (const std::string& path : openmp_libraries()) {
    const std::vector<std::vector<int>> places = places_of(path);
    if (std::ranges::find(places, cpus) == places.end()) continue;
    for (const std::vector<int>& place : places) widest.insert(widest.end(), place.begin(), place.end());
  }
  std::ranges::sort(widest);
  widest.erase(std::ranges::unique(widest).begin(), widest.end());
  return widest;
}

void run_on(const std::vector<int>& cpus) {
  Mask mask = {};
  for (const int cpu : cpus) CPU_SET_S(cpu, sizeof mask, mask);
  sched_setaffinity(0, sizeof mask, mask);
}

}  // namespace treadle
