"""Replacing a file all at once, or not at all."""

import contextlib
import glob
import os
import socket
import stat
import sys
import threading
import time
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import BinaryIO

if sys.platform != "win32":
    import fcntl

_FLUSH_SECONDS, _ABANDONED_SECONDS = 0.05, 3600
_SUFFIX = ".fr-unfinished"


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
    _remove_abandoned(folder)
    temporary = os.path.join(folder, f".{name[:48]}.{os.urandom(6).hex()}{_host()}{_SUFFIX}")
    try:
        with _locked(temporary), open(temporary, "wb") as file:
            with contextlib.suppress(OSError):  # No earlier file, or no permissions on this disk.
                os.chmod(temporary, stat.S_IMODE(os.stat(target).st_mode))
            with _flushing(file):
                yield file
            file.flush()
            os.fsync(file.fileno())
            file.close()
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
def _locked(temporary: str) -> Iterator[None]:
    """Make a file, and show that its writer is alive. The system frees the lock of a dead one."""
    with open(temporary, "xb") as file:
        if sys.platform == "win32":  # There an open file can be neither removed nor renamed.
            file.close()
        else:
            with contextlib.suppress(OSError):  # Without locks on this disk, none is removed.
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield


def _host() -> str:
    return f".{zlib.crc32(socket.gethostname().encode()):08x}"


def _remove_abandoned(folder: str) -> None:
    """Remove what killed saves have left. A lock may not reach other machines, so theirs wait."""
    for name in glob.glob(f".*{_SUFFIX}", root_dir=folder):
        path = os.path.join(folder, name)
        with contextlib.suppress(OSError):
            found = os.stat(path)
            is_ours = name.endswith(_host() + _SUFFIX) and found.st_size  # It is locked by then.
            if is_ours or time.time() - found.st_mtime > _ABANDONED_SECONDS:
                if sys.platform != "win32":
                    with open(path, "rb+") as file:
                        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                os.unlink(path)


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
