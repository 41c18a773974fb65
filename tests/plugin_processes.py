"""Runs the plugin as a user does, in a process of its own."""

import subprocess


class Plugin:
    """`command` is how each command line begins, and `folder` is where it runs."""

    def __init__(self, command, folder):
        self._command, self._folder, self._processes = command, folder, []

    def start(self, *arguments):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        process = subprocess.Popen([*self._command, *arguments], cwd=self._folder, **pipes)
        self._processes.append(process)
        return process

    def __call__(self, *arguments, code=0):
        """Run it, check its exit code, and return its output. A failure's includes stderr."""
        process = self.start(*arguments)
        out, err = process.communicate(timeout=180)
        assert process.returncode == code, out + err
        assert "Traceback" not in err
        return out if code == 0 else out + err

    def close(self):
        for process in self._processes:
            process.kill()
            process.communicate()
