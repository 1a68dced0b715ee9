"""
Applies the stored patches. They have no context lines, so only the blob hashes prove that one fits: a lenient
applier would put a hunk in the wrong place without a word.
"""

import hashlib
import re
from pathlib import Path

from . import PATCHES, BuildError


FILE_HEADER = re.compile(r"a/(\S+) b/\1\nindex ([0-9a-f]{40})\.\.([0-9a-f]{40})")
HUNK = re.compile(r"^@@ -(\d+)(?:,(\d+))? \+\S+ @@.*\n((?:[-+].*\n)*)", re.MULTILINE)


def stored_patches() -> list[Path]:
    return sorted(PATCHES.glob("*.patch"))


def split_patch(patch: Path) -> tuple[str, list[str]]:
    """The commit message, and the diff of each file. Reading as text undoes a CRLF checkout."""
    message, *diffs = re.split(r"(?m)^diff --git ", patch.read_text(encoding="utf-8"))
    return message.strip(), diffs


def blob_hash(content: bytes) -> str:
    return hashlib.sha1(b"blob %d\0" % len(content) + content, usedforsecurity=False).hexdigest()


def apply_patch(patch: Path, files: dict[str, bytes]) -> None:
    def refuse(reason: str) -> BuildError:
        return BuildError(
            f"The patch {patch.name} does not fit: {reason}. Restore it with git, and change patches only through "
            "`make patches-open` and `make patches-save`."
        )

    for diff in split_patch(patch)[1]:
        header = FILE_HEADER.match(diff)
        if header is None or header[1] not in files:
            raise refuse(f"`{diff.splitlines()[0]}` is not an edit of a file of the base")
        path, before, after = header.groups()
        if blob_hash(files[path]) != before:
            raise refuse(f"it was made for another version of {path}")
        lines = files[path].decode().split("\n")
        for position, count, body in reversed(HUNK.findall(diff)):
            removed = re.findall(r"(?m)^-(.*)$", body)
            # A hunk that removes nothing names the line that it follows.
            start = int(position) - (count != "0")
            if lines[start : start + len(removed)] != removed:
                raise refuse(f"line {position} of {path} is not the line that it removes")
            lines[start : start + len(removed)] = re.findall(r"(?m)^\+(.*)$", body)
        files[path] = "\n".join(lines).encode()
        if blob_hash(files[path]) != after:
            raise refuse(f"the patched {path} does not have the hash that the patch records")
