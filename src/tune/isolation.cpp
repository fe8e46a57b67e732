#include "tune/isolation.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstring>

#include "support/error.h"
#include "support/file.h"
#include "tune/clock.h"

namespace treadle::tune {
namespace {

/// The answer is its text, a NUL, and its kind. So it is known to be whole, even while others hold the pipe open.
[[noreturn]] void work_and_exit(const std::function<std::string()>& work, int pipe, pid_t parent) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != parent) _exit(1);
  const rlimit no_core{};
  setrlimit(RLIMIT_CORE, &no_core);
  for (const int number : {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGABRT, SIGTRAP, SIGTERM}) std::signal(number, SIG_DFL);
  // Ctrl-C is the parent's to handle.
  std::signal(SIGINT, SIG_IGN);
  Outcome outcome;
  try {
    outcome.text = work();
  } catch (const std::exception& error) {
    outcome = {Outcome::Kind::Threw, message_of(error)};
  }
  write_all(pipe, outcome.text + '\0' + static_cast<char>(outcome.kind));
  _exit(0);
}

class Child {
 public:
  explicit Child(pid_t id) : id_(id) {}
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  ~Child() {
    if (id_ == 0) return;
    kill(id_, SIGKILL);
    while (waitpid(id_, nullptr, 0) < 0 && errno == EINTR) {
    }
  }

  /// How it ended, or nothing if it still runs.
  std::string ending() {
    int status = 0;
    if (waitpid(id_, &status, WNOHANG) == 0) return "";
    id_ = 0;
    return WIFSIGNALED(status) ? strsignal(WTERMSIG(status)) : fmt::format("exit code {}", WEXITSTATUS(status));
  }

 private:
  pid_t id_;
};

}  // namespace

Outcome run_isolated(const std::function<std::string()>& work, const Isolation& isolation) {
  int ends[2];
  if (pipe2(ends, O_CLOEXEC) != 0) fail("cannot start a worker process: {}", errno_text());
  const Descriptor reading(ends[0]);
  const Descriptor writing(ends[1]);
  const pid_t parent = getpid();
  const pid_t id = isolation.fork ? isolation.fork() : fork();
  if (id < 0) fail("cannot start a worker process: {}", errno_text());
  if (id == 0) work_and_exit(work, writing.get(), parent);

  Child child(id);
  std::string answer;
  std::string ending;
  for (const Stopwatch watch; answer.size() < 2 || answer.end()[-2] != 0;) {
    pollfd wanted{reading.get(), POLLIN, 0};
    char part[4096];
    if (poll(&wanted, 1, ending.empty() ? 100 : 0) > 0) {
      answer.append(part, std::max<ssize_t>(read(reading.get(), part, sizeof part), 0));
      continue;
    }
    if (isolation.poll) isolation.poll();
    if (!ending.empty()) return {Outcome::Kind::Crashed, ending};
    ending = child.ending();
    if (ending.empty() && watch.seconds() > isolation.seconds)
      return {Outcome::Kind::Late, fmt::format("it took over {:.3g} s", isolation.seconds)};
  }
  return {static_cast<Outcome::Kind>(answer.back()), answer.substr(0, answer.size() - 2)};
}

}  // namespace treadle::tune
