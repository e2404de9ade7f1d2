"""Real processes with a time-out, which a test never leaves running."""

import os
import subprocess
import tempfile
import time
from contextlib import suppress

import psutil


class Job(subprocess.Popen):
    """Runs `command` in `folder`, one thread a process, with its output kept and no way to a corpus."""

    def __init__(self, command, folder, **env):
        self.log = tempfile.TemporaryFile("a+", encoding="utf-8")  # noqa: SIM115
        self.descendants = set()
        ours = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "LIT_MOE_DATA_DIR": str(folder / "cache")}
        super().__init__(
            list(map(str, command)),
            cwd=folder,
            env=os.environ | ours | env,
            stdout=self.log,
            stderr=self.log,
            start_new_session=True,
        )

    @property
    def output(self):
        self.log.seek(0)
        return self.log.read()

    def until(self, ready, seconds=120):
        """Wait for `ready()`, noting the processes that the job starts."""
        deadline = time.monotonic() + seconds
        while not ready():
            assert time.monotonic() < deadline, f"Timed out:\n{self.output}"
            with suppress(psutil.NoSuchProcess):
                self.descendants.update(
                    psutil.Process(self.pid).children(recursive=True) if self.poll() is None else ()
                )
            time.sleep(0.1)

    def finish(self, seconds=120):
        """Wait for the job and all that it started, and return its exit status."""
        self.until(lambda: self.poll() is not None and not any(map(_alive, self.descendants)), seconds)
        return self.returncode

    def succeed(self, seconds=120):
        assert self.finish(seconds) == 0, self.output
        return self.output

    def __exit__(self, *_):
        self.kill()
        for process in self.descendants:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.wait()
        self.log.close()


def _alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
