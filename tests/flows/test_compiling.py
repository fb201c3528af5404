import os
import subprocess
import sys

CALLER = """
import callee
from ormf.kernels.compiling import kernel

@kernel
def outer(x):
    return callee.inner(x) + callee.OFFSET

print(outer(1), len(outer.stats.cache_misses))
"""
CALLEE = """
from ormf.kernels.compiling import leaf
OFFSET = {offset}
UNUSED = {unused}

@leaf
def inner(x):
    return x * {factor}
"""


def run(folder, script=CALLER, **environment):
    (folder / "caller.py").write_text(script)
    os.utime(folder / "caller.py", (0, 0))
    inherited = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    command = [sys.executable, "-B", "caller.py"]
    return subprocess.check_output(command, cwd=folder, env=inherited | environment, text=True).split()


def test_a_kernel_is_compiled_again_only_when_something_in_it_has_changed(tmp_path):
    def after(**edits):
        (tmp_path / "callee.py").write_text(CALLEE.format(**edits))
        return run(tmp_path)

    assert after(factor=2, offset=10, unused=0) == ["12", "1"]
    assert after(factor=2, offset=10, unused=1) == ["12", "0"]
    assert after(factor=3, offset=10, unused=1) == ["13", "1"]
    assert after(factor=3, offset=20, unused=1) == ["23", "1"]


def test_kernels_run_where_nothing_can_be_written(tmp_path):
    # Files in the place of the folders, since permissions do not bind root.
    (tmp_path / "__pycache__").touch()
    home = str(tmp_path / "__pycache__")
    (tmp_path / "callee.py").write_text(CALLEE.format(factor=2, offset=10, unused=0))
    assert run(tmp_path, HOME=home, XDG_CACHE_HOME=home) == ["12", "1"]


def test_the_users_own_numba_code_is_compiled_as_without_ormf(tmp_path):
    script = """
import numba, numpy as np

def checks():
    @numba.njit
    def add(a, b):
        for i in range(len(a)):
            for j in range(a.shape[1]):
                a[i, j] += b[i, j]
    add(np.ones((2, 2)), np.ones((2, 2)))
    return add.inspect_llvm(add.signatures[0]).count("memcheck")  # LLVM's name for a check of overlap

before = checks()
from ormf.kernels.tiles import new_tile
new_tile(4, 4)
print(before, checks())
"""
    before, after = run(tmp_path, script, NUMBA_CACHE_DIR=str(tmp_path))
    assert before == after
