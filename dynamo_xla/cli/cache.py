"""`dynamo-xla cache`: showing and clearing the disk cache."""

import argparse

from dynamo_xla.compiling import disk_cache


def main(arguments: argparse.Namespace) -> int:
    if arguments.action == "clear":
        print(f"Removed {disk_cache.clear()} executables from {disk_cache.folder()}")
        return 0
    executables = disk_cache.entries(disk_cache.EXECUTABLE)
    megabytes = sum(status.st_size for _, status in executables) / 2**20
    print(f"Folder:      {disk_cache.folder()}")
    print(f"Executables: {len(executables)}")
    print(f"Size:        {megabytes:.1f} MB of {disk_cache.limit_bytes() // 2**20} MB")
    return 0
