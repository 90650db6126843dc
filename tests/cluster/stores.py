"""A place on any kind of store, as other programs see it."""

from pathlib import Path
from typing import NamedTuple

import fsspec


class Store(NamedTuple):
    url: str
    options: dict
    disk: Path | None  # Where its files lie.

    def put(self, name):
        filesystem, path = fsspec.url_to_fs(self.url, **self.options)
        if self.disk:
            (self.disk / name).parent.mkdir(parents=True, exist_ok=True)
        filesystem.pipe_file(f"{path}/{name}", b"theirs")

    def files(self):
        filesystem, path = fsspec.url_to_fs(self.url, **self.options)
        filesystem.invalidate_cache()
        return {name.removeprefix(f"{path}/"): filesystem.cat_file(name) for name in filesystem.find(path)}
