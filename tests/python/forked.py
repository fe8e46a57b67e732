"""Runs a part of a test in a child process, where it may crash, hang or change the process."""

import multiprocessing
import signal


def in_child(function, cpu_seconds=10):
    """Fails if `function` does, or if it is still computing after `cpu_seconds`, which only a fault should reach."""

    def limited():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
        function()

    child = multiprocessing.get_context("fork").Process(target=limited)
    child.start()
    child.join()
    assert child.exitcode == 0, signal.strsignal(-child.exitcode) if child.exitcode < 0 else "see standard error"
