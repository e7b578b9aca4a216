"""Replacing the result in a folder, so that the earlier one stays until the new one is complete."""

import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ddl_mpi.runtime import input_files, interrupts
from ddl_mpi.storage.atomic import discard, writing


class Replacement:
    """The new result grows in `path`, which is laid out like `home`, and is then moved there.

    `last` names the file whose presence says that a folder is complete.
    """

    def __init__(self, home: Path, last: str) -> None:
        self.path, self._moving = home / ".replacement", home / ".replacement-complete"
        self._home, self._last = home, last

    def complete(self, obsolete: Iterable[Path]) -> None:
        """Delete the earlier result's files, in their order, and put the new ones in place."""
        obsolete = list(obsolete)
        input_files.refuse_changing([*obsolete, *self._moves(self.path).values()])
        with interrupts.postponed(), writing(self._home):
            discard(obsolete)
            self.path.rename(self._moving)
            self.finish_moving()

    def finish_moving(self) -> None:
        """Also takes up the work of a process that was killed at it."""
        with writing(self._home):
            for source, target in self._moves(self._moving).items():
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.move(source, target)  # the user may have linked a folder to another disk
        shutil.rmtree(self._moving, ignore_errors=True)

    def _moves(self, folder: Path) -> dict[Path, Path]:
        files = sorted(filter(Path.is_file, folder.rglob("[!.]*")), key=lambda file: file.name == self._last)
        return {file: self._home / file.relative_to(folder) for file in files}

    def abandon(self, pattern: str = "**/*") -> None:
        """Delete an unfinished replacement, or those of its files that match."""
        discard(filter(Path.is_file, self.path.glob(pattern)))
        for folder in [*self.path.glob("*"), self.path]:
            with suppress(OSError):
                folder.rmdir()
