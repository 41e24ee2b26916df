"""The `modalign` command. Results go to standard output, and everything else to standard error."""

import atexit
import errno
import gc
import io
import os
import sys
from collections.abc import Sequence

from modalign.cli.parser import build_parser
from modalign.errors import ON_COMMAND_LINE, ModalignError, is_out_of_memory

USER_ERROR = 2
INTERRUPTED = 130
RESUME = "Finished work is kept; the same command goes on from there."


def run() -> int:
    """`main` in a process of its own. Imports make millions of objects, which the collector need not walk."""
    gc.set_threshold(100_000)
    atexit.register(_skip_last_collection)  # Registered first, so it runs last.
    return main()


def _skip_last_collection() -> None:
    gc.freeze()
    # Triton and ONNX would report what stays uncollected as leaks, from C. Python's messages still show.
    sys.stderr.flush()
    sys.stderr = os.fdopen(os.dup(2), "w", buffering=1, closefd=False)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def main(arguments: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # Windows' code pages lack most of Unicode.
            stream.reconfigure(errors="backslashreplace")
    caller = ON_COMMAND_LINE.set(True)
    try:
        options = vars(build_parser().parse_args(arguments))
        options.pop("run")(**options)
    except KeyboardInterrupt:
        print(f"modalign: interrupted. {RESUME}", file=sys.stderr)
        return INTERRUPTED
    except BrokenPipeError:  # The reader, such as `head`, has all that it wants.
        return 0
    except Exception as error:
        if not (message := _advice(error)):
            raise
        print(f"modalign: {message}", file=sys.stderr)
        return USER_ERROR
    finally:
        ON_COMMAND_LINE.reset(caller)
    return 0


def _advice(error: Exception) -> str | None:
    """One message for a fault that the user can fix; None for a bug, which keeps its traceback."""
    if isinstance(error, ModalignError):
        return str(error)
    if is_out_of_memory(error):
        return (
            "out of memory. Close other programs, or try smaller encoders or --batch-size, with a new --out."
        )
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return f"the disk is full ({error}). Make room; `modalign cache` shows what the cache takes. {RESUME}"
    return str(error) if isinstance(error, OSError) else None
