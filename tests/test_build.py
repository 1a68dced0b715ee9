"""The build, the patch tools and the series, each on a copy of the checkout."""

import ast
import re
import shutil
import sys
import zipfile
from pathlib import Path

import pytest
from comm_hooks.commands import ROOT, run

from fork.base import Base
from fork.series import FEATURE_LIST, own_files


pytestmark = pytest.mark.slow
BASE = Base.pinned()


@pytest.fixture
def checkout(tmp_path):
    ignored = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "__pycache__")
    return Path(shutil.copytree(ROOT, tmp_path / "checkout", ignore=ignored))


def archives():
    return {"ACCELERATE_BASE_WHEEL": str(BASE.wheel), "ACCELERATE_BASE_SDIST": str(BASE.sdist)}


def fork(checkout, *words, succeeds=True):
    return run([sys.executable, "-m", "fork", *words], {**archives(), "PYTHONPATH": "utils"}, succeeds, checkout)


def git(folder, *words):
    return run(["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", *words], cwd=folder)


def package_files(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.glob("accelerate/**/*.py")}


def wheel_files(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name: archive.read(name) for name in archive.namelist() if name.startswith("accelerate/")}


def test_a_wrong_hash_stops_the_build(checkout, tmp_path):
    (tmp_path / "other.whl").write_bytes(BASE.wheel.read_bytes() + b"\0")
    variables = {"ACCELERATE_BASE_WHEEL": str(tmp_path / "other.whl")}
    assert "wrong hash" in run([sys.executable, "setup.py", "--version"], variables, False, checkout)


@pytest.mark.parametrize("old, new", [("\n-  ", "\n- x"), ("\n+  ", "\n+ x"), ("index ", "index 0")])
def test_a_patch_that_does_not_fit_stops_the_build(old, new, checkout):
    patch = next(checkout.glob("patches/0001-*"))
    patch.write_text(patch.read_text().replace(old, new, 1))
    assert f"{patch.name} does not fit" in run([sys.executable, "setup.py", "--version"], archives(), False, checkout)


def test_a_crlf_checkout_gives_the_same_patched_base(checkout):
    for patch in checkout.glob("patches/*.patch"):
        patch.write_bytes(patch.read_bytes().replace(b"\n", b"\r\n"))
    fork(checkout, "tree")
    assert package_files(checkout / "build/tree") == package_files(ROOT / "build/tree")


def test_no_test_module_imports_another():
    """What tests share goes in a helper module, which can come with an earlier patch."""
    imports = [
        (path.name, ast.unparse(node))
        for path in ROOT.glob("tests/**/*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, (ast.Import, ast.ImportFrom))
    ]
    test_modules = {path.stem for path in ROOT.glob("tests/**/test_*.py")}
    assert imports and not [(name, line) for name, line in imports if test_modules & set(re.findall(r"\w+", line))]


def test_patches_quote_only_what_they_remove():
    lines = [line for patch in ROOT.glob("patches/*.patch") for line in patch.read_text().splitlines()]
    assert lines and not [line for line in lines if line.startswith(" ")]


def test_opening_and_saving_keeps_the_series_and_takes_an_edit(checkout):
    def stored():
        return {patch.name: patch.read_bytes() for patch in checkout.glob("patches/*.patch")}

    before, tree = stored(), checkout / "build/patches"
    fork(checkout, "open")
    with open(tree / "src/accelerate/logging.py", "a") as file:
        file.write("EDITED = True\n")
    assert "uncommitted" in fork(checkout, "save", succeeds=False)
    git(tree, "commit", "--all", "--message", "Edit logging")
    fork(checkout, "save")
    assert before.items() < stored().items() and len(stored()) == len(before) + 1
    fork(checkout, "tree")
    assert (checkout / "build/tree/accelerate/logging.py").read_text().endswith("EDITED = True\n")


IMPORT_EACH = """
import importlib, os, subprocess, sys, traceback
# Once, and not in each fork.
import huggingface_hub, torch._dynamo, torch.distributed.fsdp
for commit in sys.argv[1:]:
    subprocess.run(["git", "checkout", "--quiet", commit], check=True)
    changed = subprocess.check_output(["git", "show", "--name-only", "--format=", commit, "src"], text=True).split()
    # Importing it compiles its kernels.
    changed = [path for path in changed if not path.endswith("numba_cpu.py")]
    if not os.fork():
        try:
            for path in ["src/accelerate/commands/accelerate_cli.py", *changed]:
                module = importlib.import_module(path[4:-3].replace("/", "."))
                assert module.__file__.startswith(os.getcwd())
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    assert os.wait()[1] == 0, commit
"""


def test_the_series_applies_imports_at_each_patch_and_ends_at_the_wheel(checkout, wheel, tmp_path):
    fork(checkout, "series")
    assert "Subject:" in (checkout / "dist/cover-letter.txt").read_text()
    upstream = tmp_path / "upstream"
    BASE.unpack_sdist(upstream)
    for words in (["init"], ["add", "--all"], ["commit", "--message", "base"], ["tag", "base"]):
        git(upstream, *words)
    git(upstream, "am", *sorted(checkout.glob("dist/series/*.patch")))
    assert package_files(upstream / "src") == wheel_files(wheel)
    assert [path for path, content in own_files().items() if (upstream / path).read_bytes() != content] == []
    commits = git(upstream, "rev-list", "--reverse", "base..HEAD").split()
    for commit in commits:
        changes = dict(
            line.split()[::-1] for line in git(upstream, "show", "--name-status", "--format=", commit).splitlines()
        )
        assert any(path.startswith("tests/") for path in changes), changes
        assert {path for path in own_files() if changes.get(path, "A") != "A"} <= {FEATURE_LIST}
    run([sys.executable, "-c", IMPORT_EACH, *commits], {"PYTHONPATH": str(upstream / "src")}, cwd=upstream)


def test_a_file_that_no_patch_adds_stops_the_series(checkout):
    (checkout / "src/accelerate/comm_hooks/features/new").mkdir()
    (checkout / "src/accelerate/comm_hooks/features/new/__init__.py").touch()
    assert "No patch adds src/accelerate/comm_hooks/features/new/" in fork(checkout, "series", succeeds=False)


def test_uv_installs_the_same_package_from_git(checkout, wheel, tmp_path):
    for words in (["init"], ["add", "--all"], ["commit", "--message", "all"]):
        git(checkout, *words)
    target = ["--no-deps", "--no-cache", "--target", tmp_path / "site", "--python", sys.executable]
    run([sys.executable, "-m", "uv", "pip", "install", *target, f"accelerate @ git+{checkout.as_uri()}"], archives())
    assert package_files(tmp_path / "site") == wheel_files(wheel)
    assert (tmp_path / f"site/accelerate-{BASE.fork_version}.dist-info").is_dir()


def test_make_demo_takes_a_file_name_as_typed(tmp_path):
    name = f"{tmp_path}/it's $1 $(shell touch {tmp_path}/ran) `x`.txt"
    output = run(["make", "--assume-old=tree", "demo", f"VENV={sys.prefix}", f"TEXT={name}"], succeeds=False, cwd=ROOT)
    assert f"Cannot train on --text {name}:" in output and "Traceback" not in output
    assert not (tmp_path / "ran").exists()
