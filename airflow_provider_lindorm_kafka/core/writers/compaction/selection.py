"""Decides, from their sizes, which files of a partition to merge."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

TARGET_FILE_BYTES = 128 * 2**20
MAX_FILES = 5_000  # of one swap, whose names are in the ledger's state


class FileSize(NamedTuple):
    size_bytes: int
    bucket: Hashable = None
    """Only the files of one bucket can be merged."""


def group_small_files(files: Sequence[FileSize], *, is_growing: bool) -> list[list[int]]:
    """Return the indexes of the files for each new file, or nothing unless that at least halves their number.

    :param is_growing: more files will follow. A file is then merged only into one of at least twice its size, so that
        a row is rewritten a logarithmic number of times
    """
    buckets = defaultdict(list)
    for index, file in enumerate(files):
        if file.size_bytes < TARGET_FILE_BYTES * 3 // 4:
            buckets[file.bucket].append(index)
    groups = []
    for indexes in buckets.values():
        indexes.sort(key=lambda index: files[index].size_bytes)
        total_bytes = sum(files[index].size_bytes for index in indexes)
        while is_growing and indexes and 2 * files[indexes[-1]].size_bytes > total_bytes:
            total_bytes -= files[indexes.pop()].size_bytes
        output_count, preceding_bytes = max(round(total_bytes / TARGET_FILE_BYTES), 1), 0
        outputs = defaultdict(list)
        for index in sorted(indexes):
            size_bytes = files[index].size_bytes
            outputs[(preceding_bytes + size_bytes // 2) * output_count // (total_bytes + 1)].append(index)
            preceding_bytes += size_bytes
        groups += [group for group in outputs.values() if group[1:]]
    return groups if 2 * sum(len(group) - 1 for group in groups) >= len(files) else []
