"""Machines of our own, made of namespaces. They have no route to any other, and need root."""

import psutil


class Machine:
    """Runs `setup`, a shell script, in new namespaces. With `daemons`, all that it starts ends with it."""

    def __init__(self, ddl, setup, *words, daemons=False):
        self._ddl = ddl
        script = f'ip link set lo up\n{setup}\necho "ready"\nsleep 3000 & wait'
        spaces = ["--net", "--uts", "--mount", *["--pid"] * daemons]
        unshare = ["unshare", *spaces, *["--mount-proc"] * daemons, "--kill-child"]
        holder = ddl.start_command(*unshare, "bash", "-euc", script, "setup", *words)
        assert holder.stdout.readline() == "ready\n", holder.communicate()
        self.pid = psutil.Process(holder.pid).children()[0].pid
        self.enter = ("nsenter", f"--target={self.pid}", *spaces)

    def run(self, *command, cwd="/", **options):
        return self._ddl.command(*self.enter, "env", f"--chdir={cwd}", *command, **options)
