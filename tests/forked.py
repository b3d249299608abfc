"""Runs `faceage` commands in real processes. They fork from a server that has done the slow imports once."""

import atexit
import gc
import multiprocessing
import os
import signal
import socket
import tempfile

import jax
from matplotlib.figure import Figure

from faceage_jax import cli

TIMEOUT = 600

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["faceage_jax.commands.train", "matplotlib.figure"])


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


class Host(_context.Process):
    """One process of a command. `setup` is called in it first, so it must be a module's function or a partial."""

    def __init__(self, argv, devices, setup, log):
        super().__init__()
        self.argv, self.devices, self.setup, self.log = list(map(str, argv)), devices, setup, log
        self.environment = dict(os.environ)

    def run(self):
        os.environ.update(self.environment)
        os.dup2(os.open(self.log, os.O_WRONLY | os.O_APPEND), 2)
        signal.signal(signal.SIGINT, signal.default_int_handler)  # Even where the tests run in the background.
        jax.config.update("jax_num_cpu_devices", self.devices)
        gc.set_threshold(50_000)
        Figure.savefig = lambda *_, **__: None  # See `unrendered_charts` in conftest.py.
        if self.setup:
            self.setup()
        try:
            cli.main(self.argv)
        finally:
            atexit._run_exitfuncs()  # multiprocessing skips them, and JAX leaves its cluster in one.

    def stderr(self):
        with open(self.log) as file:
            return file.read()


def start(argv, hosts=1, devices=1, setup=None, own=lambda index: [], *, logs):
    """Starts a command on `hosts` processes that join over loopback. `own` gives each one's further flags."""
    cluster = f"--coordinator={free_address()}", f"--num_processes={hosts}"
    processes = []
    for index in range(hosts):
        descriptor, log = tempfile.mkstemp(dir=logs)
        os.close(descriptor)
        joining = [*cluster, f"--process_id={index}"] if hosts > 1 else []
        processes.append(Host([*argv, *own(index), *joining], devices, setup, log))
        processes[-1].start()
    return processes


def finish(processes, status=0):
    """Waits for the processes, checks their exit status, and returns each one's standard error."""
    for process in processes:
        process.join(TIMEOUT)
    logs = [process.stderr() for process in processes]
    assert [process.exitcode for process in processes] == [status] * len(processes), "\n".join(logs)
    return logs


def kill(processes):
    for process in processes:
        process.kill()
    for process in processes:
        process.join()


def signal_at_step_3(number):
    """A `setup` with which the last host signals itself. A signal from outside could come after a short run's end."""
    from faceage_jax.training.monitor import Monitor  # Slow to import, and conftest.py imports this file.

    step_done = Monitor.step_done

    def signalling(self, step, logs):
        if step == 3 and jax.process_index() == jax.process_count() - 1:
            signal.raise_signal(number)
            signal.raise_signal(number)  # As a launcher repeats it.
        step_done(self, step, logs)

    Monitor.step_done = signalling
