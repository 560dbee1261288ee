"""Every script in examples/ runs as a user would run it, and does what it says."""

import ast
import math
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[1]
SCRIPTS = [path.relative_to(ROOT / "examples").as_posix() for path in ROOT.glob("examples/*/*.py")]
# The other files in triton/ only define the kernels that check_steps.py runs.
SCRIPTS = [name for name in SCRIPTS if "triton/" not in name or name == "triton/check_steps.py"]
# A script that is too long or needs a download gives its short form on a line of its own.
SHORT_FORM = "# Quick check:"
# What the guide prints under a script. A GPU or a shifted seed draws other random numbers.
OUTPUTS = ROOT / "docs" / "outputs"
SAME_DRAWS = "SEED_SHIFT" not in os.environ and not torch.cuda.is_available()


def numbers(label, text):
    return [float(each) for each in re.findall(label + r" ?(-?[\d.]+\d|nan|inf)", text)]


def falls(label):
    def check(text):
        first, *_, last = numbers(label, text)
        return last < first

    return check


def every_rank_learns(text):
    before, after = numbers("loss", text), numbers("->", text)
    return len(before) == 4 and all(b > a for b, a in zip(before, after, strict=True))


def weights_add_up(text):
    """To 1 for each of three tokens under Mixtral's router, then to DeepSeek's scale."""
    pairs = re.findall(r"(\d+\.\d+),? +(\d+\.\d+)", text)
    return [round(float(a) + float(b), 2) for a, b in pairs] == [1] * 3 + [2.5] * 3


def starts_near_chance(text):
    losses = numbers("loss", text) + numbers("validation", text)
    return losses and all(abs(loss - math.log(256)) < 1 for loss in losses)


# What the output must show. A script that is not listed checks its own result.
EXPECTED = {
    "jax/layer.py": falls("loss"),
    "jax/routing.py": weights_add_up,
    "jax/train.py": falls("loss"),
    "pytorch/balancing.py": falls("max/mean"),
    "pytorch/expert_parallel.py": every_rank_learns,
    "pytorch/finetune.py": lambda text: numbers("->", text) < numbers("held-out loss", text),
    "pytorch/gptq.py": lambda text: 0 < numbers("held-out logits:", text)[0] < 0.5,
    "pytorch/layer.py": falls("loss"),
    "pytorch/routing.py": weights_add_up,
    "pytorch/train.py": starts_near_chance,
}


@pytest.mark.parametrize("name", sorted(SCRIPTS))
def test_example_does_what_it_says(name, tmp_path):
    script = ROOT / "examples" / name
    source = script.read_text(encoding="utf-8")
    short = next((line for line in source.splitlines() if line.startswith(SHORT_FORM)), SHORT_FORM)
    result = subprocess.run(
        [sys.executable, script, *short.removeprefix(SHORT_FORM).split()],
        cwd=tmp_path,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    if name in EXPECTED:
        assert EXPECTED[name](result.stdout), result.stdout
    else:
        assert any(map(is_an_assertion, ast.walk(ast.parse(source)))), "nothing checks its result"
    if SAME_DRAWS and (shown := (OUTPUTS / name).with_suffix(".txt")).exists():
        renew = f"if the change is meant: python examples/{name} > {shown.relative_to(ROOT)}"
        assert agree(result.stdout, shown.read_text(encoding="utf-8")), result.stdout + renew


def agree(printed, shown):
    """The same words and integers. Another CPU may round a decimal's last digit the other way."""
    ours, theirs = (re.findall(r"\d+\.\d+|\w+|\S", text) for text in (printed, shown))

    def close(a, b):
        if not all(re.fullmatch(r"\d+\.\d+", each) for each in (a, b)):
            return a == b
        return abs(float(a) - float(b)) < 1.5 * 0.1 ** min(len(b.partition(".")[2]), 5)

    return len(ours) == len(theirs) and all(map(close, ours, theirs))


def test_a_stale_output_is_found():
    assert agree("loss 0.125 [3, 4]", "loss 0.124 [3, 4]")
    for stale in ("loss 0.123 [3, 4]", "loss -0.125 [3, 4]", "loss 0.125 [3, 5]", "loss 0.125"):
        assert not agree("loss 0.125 [3, 4]", stale)
    shown = {path.relative_to(OUTPUTS).with_suffix(".py") for path in OUTPUTS.glob("*/*")}
    assert shown and shown <= set(map(Path, SCRIPTS))


def is_an_assertion(node):
    return isinstance(node, ast.Assert) or getattr(node, "attr", "").startswith("assert_")


def test_gptq_never_saves_over_a_model(tmp_path, monkeypatch, capsys):
    pytest.importorskip("transformers")
    (tmp_path / "model.safetensors").touch()
    monkeypatch.setattr(sys, "argv", ["gptq.py", str(tmp_path), "--save", str(tmp_path)])
    with pytest.raises(SystemExit):
        runpy.run_path(str(ROOT / "examples/pytorch/gptq.py"), run_name="__main__")
    assert "--save must be a new or empty folder" in capsys.readouterr().err
