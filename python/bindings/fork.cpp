#include "fork.h"

#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <map>

#include "shared.h"
#include "support/signal_handlers.h"

namespace treadle::python {
namespace {

/// While one exists, the signals that have a Python handler are only noted. They are sent again when it ends.
/// Blocking them would not do, since another thread would take them and pass them on to Python.
class HeldSignals {
 public:
  HeldSignals() {
    // Python runs its handlers on the main thread alone.
    if (gettid() != process_) return;
    const nb::object handler_of = nb::module_::import_("signal").attr("getsignal");
    for (int number = 1; number < NSIG; ++number) {
      if (PyCallable_Check(handler_of(number).ptr()) != 0) usual_[number] = {};
    }
    struct sigaction noting = {};
    noting.sa_handler = [](int number) { has_come[number] = true; };
    const SignalHandlersLock lock;
    for (auto& [number, action] : usual_) sigaction(number, &noting, &action);
  }
  HeldSignals(const HeldSignals&) = delete;
  HeldSignals& operator=(const HeldSignals&) = delete;
  ~HeldSignals() {
    const SignalHandlersLock lock;
    for (const auto& [number, action] : usual_) {
      sigaction(number, &action, nullptr);
      if (has_come[number].exchange(false) && getpid() == process_) kill(process_, number);
    }
  }

 private:
  static inline std::atomic<bool> has_come[NSIG];
  pid_t process_ = getpid();
  std::map<int, struct sigaction> usual_;
};

}  // namespace

int fork_python() {
  const nb::gil_scoped_acquire locked;
  // Python drops what is raised inside its at-fork hooks, so a Ctrl-C that it handled there would be lost.
  const HeldSignals held;
  check_signals();
  PyOS_BeforeFork();
  const pid_t id = fork();
  const int error = errno;
  id == 0 ? PyOS_AfterFork_Child() : PyOS_AfterFork_Parent();
  errno = error;
  return id;
}

}  // namespace treadle::python
