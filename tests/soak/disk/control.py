"""A mapped file through which the run breaks a service's disk calls, and sees them."""

import ctypes
import mmap

CALLS = ("preadv", "pread", "pwritev", "pwrite", "fsync")
READS, WRITES = CALLS[:2], CALLS[2:]
WORK, FAIL, SLOW, HANG, TEAR = range(5)


class Control(ctypes.Structure):
    """Its counts outlast the service, so they say what it was doing when it was killed."""

    _fields_ = (
        # The run sets these. `calls` and `folders` have a bit for each.
        ("mode", ctypes.c_int),
        ("calls", ctypes.c_int),
        ("folders", ctypes.c_int),
        ("errno", ctypes.c_int),
        ("delay", ctypes.c_double),
        # The service sets these.
        ("struck", ctypes.c_int),
        ("writes_under_way", ctypes.c_int),
    )

    @classmethod
    def open(cls, path):
        with open(path, "a+b") as file:
            file.truncate(ctypes.sizeof(cls))
            return cls.from_buffer(mmap.mmap(file.fileno(), 0))

    def begin(self, mode, calls, folders, errno=0, delay=0.0):
        self.calls = sum(1 << CALLS.index(call) for call in calls)
        self.folders = sum(1 << number for number in folders)
        self.errno, self.delay, self.struck = errno, delay, 0
        self.mode = mode

    def end(self):
        self.mode = WORK

    def mode_for(self, call, folder):
        is_chosen = self.calls >> CALLS.index(call) & self.folders >> folder & 1
        return self.mode if is_chosen else WORK
