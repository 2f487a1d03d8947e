"""Replacing a file all at once, or not at all."""

import contextlib
import os
import stat
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import BinaryIO

_FLUSH_SECONDS = 0.05


@contextlib.contextmanager
def replacing(path: str) -> Iterator[BinaryIO]:
    """Open a new file that takes the place of `path` once it is complete and on the disk.

    A symbolic link is followed, and an earlier file hands on its permissions.
    """
    target = os.path.realpath(path)
    folder, name = os.path.split(target)
    if os.path.exists(target) and not os.path.isfile(target):
        kind = "a folder" if os.path.isdir(target) else "not a regular file"
        raise ValueError(f"{path!r} is {kind}. Give the name of a file to write.")
    temporary = os.path.join(folder, f".{name[:48]}.{os.urandom(6).hex()}.tmp")
    try:
        with open(temporary, "xb") as file:
            with contextlib.suppress(OSError):  # No earlier file, or no permissions on this disk.
                os.chmod(temporary, stat.S_IMODE(os.stat(target).st_mode))
            with _flushing(file):
                yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, target)
    except BaseException as error:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        if isinstance(error, OSError) and error.errno is not None:
            reason = f"{error.strerror} (nothing was saved, and an earlier file is unchanged)"
            raise OSError(error.errno, reason, path) from error
        raise
    _flush_folder(folder)


@contextlib.contextmanager
def _flushing(file: BinaryIO) -> Iterator[None]:
    """Keep the disk busy while a large file is written, so that the last flush is short."""
    if not threading.main_thread().is_alive():  # Python starts no threads while it exits.
        yield
        return
    written = threading.Event()

    def flush() -> None:
        while not written.wait(_FLUSH_SECONDS):
            os.fsync(file.fileno())

    with ThreadPoolExecutor(max_workers=1) as worker:
        try:
            flushes = worker.submit(flush)
            yield
        finally:
            written.set()
    flushes.result()  # The system reports a failed write only once.


def _flush_folder(folder: str) -> None:
    """Make the new name survive a power cut, on the systems that can flush a folder."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
