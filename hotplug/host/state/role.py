"""What part a process plays in its program."""

from __future__ import annotations


class ProcessRole:
    """Which of a plugin's callbacks this process runs. A new one is a program's first process."""

    def __init__(self) -> None:
        self.is_first = True
        """The first process runs the jobs that have `once=True`."""
        self.runs_jobs = True
        """This says whether `background` jobs and `while_live` generators begin here."""
        self.is_worker = False
        """A worker has its first plugins from another process, which may have checked less."""
        self.inherited: dict[str, str] | None = None
        """These are the standing overrides that another process has given it to start from."""
        self.has_forked = False
        """It is true once this process has forked a worker."""
