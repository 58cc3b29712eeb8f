"""Installs the package outside the checkout, in each of the ways that a user might."""

import pathlib
import re
import shutil
import subprocess
import sys
import sysconfig

import pytest

ROOT = pathlib.Path(__file__).parents[1]
pytestmark = pytest.mark.packaging


def run(*command, cwd):
    done = subprocess.run(
        command, cwd=cwd, check=True, timeout=500, stdout=subprocess.PIPE, text=True
    )
    return done.stdout


@pytest.mark.parametrize("way", ["wheel", "sdist", "git"])
def test_an_installation_runs_the_readmes_first_example(way, tmp_path):
    source, python = tmp_path / "source", tmp_path / "env/bin/python"
    for name in run("git", "ls-files", cwd=ROOT).splitlines():
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, source / name)
    if way == "git":
        identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
        for command in (["init"], ["add", "."], [*identity, "commit", "-m", "test"]):
            run("git", *command, cwd=source)
        requirement = f"git+{source.as_uri()}"
    else:
        run(sys.executable, "-m", "uv", "build", f"--{way}", cwd=source)
        (requirement,) = source.glob("dist/mixedgrad-*")

    # A new environment that borrows the dependencies, but not the editable mixedgrad, from ours.
    run(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    (packages,) = tmp_path.glob("env/lib/python*/site-packages")
    run(python, "-m", "pip", "install", "--no-deps", requirement, cwd=tmp_path)
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    shutil.rmtree(source)
    assert (packages / "mixedgrad/py.typed").exists()
    assert not (packages / "layers").exists()

    code = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL)[1]
    printed = run(python, "-c", f"{code}\nprint(mg.layers.__file__)", cwd=tmp_path)
    assert all(promised in printed for promised in ("0.0e+00", "1.0e-08", str(packages)))


def resolved(folder, *requirements):
    """What an installer would put in a new environment on Linux, with each version."""
    (folder / "wanted.in").write_text("\n".join(requirements))
    command = sys.executable, "-m", "uv", "pip", "compile", "wanted.in", "--quiet"
    listing = run(*command, "--no-annotate", "--no-header", "--python-platform=linux", cwd=folder)
    return set(listing.splitlines())


@pytest.mark.parametrize("theirs", ["tensorflow-cpu", "tensorflow[and-cuda]==2.19.*"])
def test_it_adds_nothing_to_the_tensorflow_that_a_user_has(theirs, tmp_path):
    before, after = resolved(tmp_path, theirs), resolved(tmp_path, theirs, str(ROOT))
    assert before < after
    assert not [line for line in after - before if line.startswith(("tensorflow", "nvidia"))]


def test_without_tensorflow_the_import_says_what_to_install():
    command = [sys.executable, "-S", "-c", "import mixedgrad"]
    failed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=60)
    assert re.search(r"ImportError: mixedgrad needs TensorFlow.*and-cuda", failed.stderr)
