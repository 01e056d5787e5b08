import importlib
import sys
from pathlib import Path

import pytest


class OwnFiles:
    """Python files of the user's, in the working folder."""

    def __init__(self):
        self.names = []

    def write(self, name, source):
        Path(f"{name}.py").write_text(source)
        importlib.invalidate_caches()
        self.names.append(name)

    def forget(self):
        for name in self.names:
            sys.modules.pop(name, None)


@pytest.fixture
def own_files(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    files = OwnFiles()
    yield files
    files.forget()
