"""Runs a module whose disk calls obey a `Control`: faulty_service CONTROL DRIVES MODULE ...

DRIVES holds the disk's folders, each with its number at the end of its name.
"""

import os
import random
import runpy
import sys
import threading
import time
from functools import partial

from kvstore.tiers.disk.format import PAGE
from soak.disk.control import CALLS, FAIL, HANG, SLOW, TEAR, WORK, Control

_, _control_path, _drives, _module, *_arguments = sys.argv
_control, _lock = Control.open(_control_path), threading.Lock()


def _call(name, real, descriptor, *arguments):
    path = os.readlink(f"/proc/self/fd/{descriptor}").removesuffix(" (deleted)")
    if not path.startswith(f"{_drives}/"):
        return real(descriptor, *arguments)
    mode = _control.mode_for(name, int(os.path.relpath(path, _drives).partition("/")[0][-1]))
    if mode == TEAR and not _write_a_part(name, real, descriptor, *arguments):
        mode = WORK
    with _lock:
        _control.struck += bool(mode)
    if mode == FAIL:
        raise OSError(_control.errno, os.strerror(_control.errno))
    if mode == SLOW:
        time.sleep(_control.delay)
    while mode in (HANG, TEAR) and _control.mode == mode:
        time.sleep(0.005)
    is_write = name.startswith("pwrite")
    _count_writes(is_write)
    try:
        return real(descriptor, *arguments)
    finally:
        _count_writes(-is_write)


def _count_writes(change):
    with _lock:
        _control.writes_under_way += change


def _write_a_part(name, real, descriptor, data, offset):
    """Whether it was long enough to tear. Direct I/O takes only whole pages."""
    if name == "pwrite":
        # At 0 is the index's header, which would otherwise always be the one that is torn.
        return offset and real(descriptor, data[: random.randrange(1, len(data))], offset)
    pages = [each[at : at + PAGE] for each in data for at in range(0, len(each), PAGE)]
    return len(pages) > 1 and real(descriptor, pages[: random.randrange(1, len(pages))], offset)


for _name in CALLS:
    setattr(os, _name, partial(_call, _name, getattr(os, _name)))
sys.argv[1:] = _arguments
runpy.run_module(_module, run_name="__main__")
