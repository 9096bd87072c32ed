"""Has Linux keep a process, and all that it starts, from changing its working folder. They change a copy.

This covers what `shield` cannot see: compiled code that opens files itself, and other programs.
"""

from __future__ import annotations

import ctypes
import os
import sys
from pathlib import Path

_NEW_MOUNTS, _NEW_USER, _PRIVATE_TREE = 0x20000, 0x10000000, 0x44000


def overlay_working_folder(scratch: str) -> None:
    """Do so if the system allows it. The process must have no other thread yet.

    A home folder is left alone, since libraries download into it. A namespace cannot be left, so a child tries first.
    """
    here = os.stat(".")
    own = not os.geteuid() or (here.st_uid, here.st_gid) == (os.geteuid(), os.getegid())
    if sys.platform == "linux" and own and not Path.home().is_relative_to(Path.cwd()):
        if not (child := os.fork()):
            try:
                os._exit(not _mount(Path(scratch, "trial")))
            finally:
                os._exit(1)
        if not os.waitpid(child, 0)[1]:
            _mount(Path(scratch, "overlay"))


def _mount(scratch: Path) -> bool:
    libc, user, group = ctypes.CDLL(None), os.geteuid(), os.getegid()
    if libc.unshare(_NEW_MOUNTS | _NEW_USER * bool(user)):
        return False
    maps = {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}
    for name, text in maps.items() if user else ():
        Path("/proc/self", name).write_text(text)
    for name in ("upper", "work"):
        (scratch / name).mkdir(parents=True)
    here, options = os.getcwdb(), os.fsencode(f"lowerdir=.,upperdir={scratch}/upper,workdir={scratch}/work,userxattr")
    if any(line.split()[1].startswith(here + b"/") for line in Path("/proc/self/mounts").read_bytes().splitlines()):
        return False  # The overlay would hide what is mounted inside.
    if libc.mount(None, b"/", None, _PRIVATE_TREE, None) or libc.mount(b"overlay", here, b"overlay", 0, options):
        return False
    os.chdir(here)
    return True
