#include "runtime/gpu/pending_results.h"

#include "runtime/threads/forks.h"

namespace treadle {
namespace {

struct Pending {
  Bytes result;
  Site site;
  std::function<void()> wait;
};

/// By their data. It is never destroyed, since results may outlive everything else.
auto& all_pending() {
  static auto* const all = new std::map<const char*, const Pending*>;
  return *all;
}

}  // namespace

Bytes track_result(const Bytes& result, const Site& site, const Queue& queue) {
  const auto forget = [](const Pending* own) {
    std::unique_lock lock(fork_safe_mutex(&all_pending()));
    all_pending().erase(own->result.data());
    lock.unlock();
    delete own;
  };
  const std::shared_ptr<const Pending> pending(new Pending{result, site, queue.waiter()}, forget);
  const std::scoped_lock lock(fork_safe_mutex(&all_pending()));
  all_pending()[result.data()] = pending.get();
  return {{pending, result.data()}, result.size()};
}

bool await_result(const TensorView& array, const Site& reader) {
  const auto* data = static_cast<const char*>(array.data);
  std::unique_lock lock(fork_safe_mutex(&all_pending()));
  const auto after = all_pending().upper_bound(data);
  if (after == all_pending().begin()) return false;
  const auto& [start, pending] = *std::prev(after);
  // An OpenCL buffer is a handle, with no addresses inside it.
  const int64_t extent = array.device.kind == DeviceKind::OpenCl ? 1 : pending->result.size();
  if (pending->site.device.kind != array.device.kind || data - start >= extent || pending->site == reader) return false;
  const std::function<void()> wait = pending->wait;
  lock.unlock();
  wait();
  return true;
}

}  // namespace treadle
