"""Compiled functions give the right answer whatever the state of their cache."""

import importlib.util
import re
import sys
from pathlib import Path

import numba
import pytest

import sm_combined

SOURCE = """
from sm_combined.compilation import compiled

@compiled()
def double(x):
    return 2 * x
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Import a compiled function afresh, as a new process would."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    path = tmp_path / "doubling.py"
    path.write_text(SOURCE)

    def fresh():
        spec = importlib.util.spec_from_file_location("tests_doubling", path)
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, spec.name, module)
        spec.loader.exec_module(module)
        return module.double

    return fresh


def test_no_folder_can_be_written(load, monkeypatch):
    def refuse(*args, **kwargs):
        raise PermissionError

    monkeypatch.setattr("tempfile.TemporaryFile", refuse)  # numba's test of a folder
    double = load()
    assert double(21) == 42
    assert double.stats.cache_path is None


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize(
    "damage",
    [lambda b: b"", lambda b: b[: len(b) // 2], lambda b: b[:100] + bytes(200) + b[300:]],
    ids=["empty", "cut short", "overwritten"],
)
def test_a_damaged_cache_is_replaced(load, tmp_path, suffix, damage):
    load()(1)
    (file,) = tmp_path.rglob(f"*.{suffix}")
    file.write_bytes(damage(file.read_bytes()))
    assert load()(21) == 42
    cached = load()
    assert cached(21) == 42
    assert cached.stats.cache_hits


def test_every_compiled_function_uses_the_shared_decorator():
    files = Path(sm_combined.__file__).parent.rglob("*.py")
    direct = [file.name for file in files if re.search(r"\bn?jit\b", file.read_text("utf-8"))]
    assert direct == ["compilation.py"]
