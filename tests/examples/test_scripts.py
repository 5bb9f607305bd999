"""The scripts in examples/ run, and each checks its own result."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("torch")
pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


def run(script, *arguments):
    search_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    done = subprocess.run(
        [sys.executable, ROOT / "examples" / script, *arguments],
        env=os.environ | {"PYTHONPATH": search_path, "GLOO_SOCKET_IFNAME": loopback},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_a_tiny_transformer_follows_pytorch():
    assert "The losses differ by at most" in run("train_transformer.py", "--tiny", "--fuse")


@pytest.mark.gpu
def test_a_small_transformer_follows_pytorch_for_100_steps():
    assert "\n   100 " in run("train_transformer.py")


def test_two_processes_share_a_perceptron():
    assert run("tensor_parallel.py").count("agrees with the unsplit perceptron") == 2
