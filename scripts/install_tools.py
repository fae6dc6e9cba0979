"""Installs the conda-forge packages listed in a file into a prefix, without conda."""

import asyncio
import os
import sys
from pathlib import Path

from rattler import VirtualPackage, install, solve


async def main(listing: Path, prefix: Path) -> None:
    records = await solve(
        ["conda-forge"],
        listing.read_text().splitlines(),
        virtual_packages=VirtualPackage.detect(),
    )
    await install(records, prefix, cache_dir=prefix.parent / "packages", show_progress=False)


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1]), Path(sys.argv[2])))
    # The installer's native threads can crash an interpreter that is shutting down.
    os._exit(0)
