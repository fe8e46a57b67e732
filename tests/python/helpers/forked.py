"""Runs a part of a test in a child process, where it may crash, hang or change the process."""

import multiprocessing
import signal


def in_child(function, cpu_seconds=10, wall_seconds=0):
    """Fails if `function` does, or if it outlasts a limit, which only a fault should reach. 0 is no limit."""

    def limited():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(wall_seconds)
        function()

    child = multiprocessing.get_context("fork").Process(target=limited)
    child.start()
    child.join()
    assert child.exitcode == 0, signal.strsignal(-child.exitcode) if child.exitcode < 0 else "see standard error"
