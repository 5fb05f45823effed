"""Writes sub1's dictionary as a C++ initializer list: write_dictionary.py SOURCE TARGET."""

import pathlib
import runpy
import sys

source, target = sys.argv[1:]
words = runpy.run_path(source)["sparse_entries"]()
pathlib.Path(target).write_text("".join(f"{word:#x},\n" for word in words), encoding="ascii")
