"""A variation really changes the seeds and the kernels, in a process and in its children.

And `checks.margins` really measures what the seeds do to an assertion.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

from checks import margins
from checks.variations import environment

ROOT = Path(__file__).parents[1]
PROBE = """
import json, jax, numpy, torch
from moe_ref.parallel import run_ranks

print(json.dumps({
    "kernels": torch.backends.cpu.get_cpu_capability(),
    "seeds": [
        torch.manual_seed(7).initial_seed(),
        torch.Generator().manual_seed(7).initial_seed(),
        numpy.random.default_rng(7).bit_generator.seed_seq.entropy,
        numpy.random.default_rng([7, 0]).bit_generator.seed_seq.entropy[0],
        int(jax.random.key_data(jax.random.key(7))[1]),
        *run_ranks(lambda rank, size: torch.manual_seed(7).initial_seed(), 1),
    ],
}))
"""


def test_a_variation_takes_effect():
    command = [sys.executable, "checks/variations.py", "scalar-seed4", sys.executable, "-c", PROBE]
    found = json.loads(subprocess.check_output(command, cwd=ROOT))
    assert found == {"kernels": "DEFAULT", "seeds": [4007] * 6}


def test_another_sitecustomize_still_runs(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("print(__name__)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    printed = subprocess.check_output([sys.executable, "-c", ""], env=environment("seed1"))
    assert printed.split() == [b"sitecustomize"]


def test_an_unknown_variation_is_refused():
    command = [sys.executable, "checks/variations.py", "avx3", "true"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 1 and "avx2" in done.stderr


CHAPTER = """---
file_format: mystnb
kernelspec: {name: python3}
---

```{code-cell}
import numpy as np

draws = np.random.default_rng(0).normal(size=3)
assert len(draws) == 4
assert (draws > -10).all() and 1 < 2
```
"""


def test_margins_are_measured_over_seeds_and_past_a_failure(tmp_path, capsys):
    (path := tmp_path / "chapter.md").write_text(CHAPTER)
    assert not margins.measure(path, seeds=2)
    seeds = np.array([0, 1000]) + margins.FIRST_SHIFT - int(os.environ.get("SEED_SHIFT", 0))
    lowest = np.array([np.random.default_rng(int(seed)).normal(size=3).min() for seed in seeds])
    _, measured, failed = capsys.readouterr().out.splitlines()  # 1 < 2 depends on no seed
    expected = (lowest.mean() + 10) / lowest.std(ddof=1)
    assert measured.split() == (
        f"{expected:.1f} sd closest -10 < {lowest.min():.3g} draws > -10".split()
    )
    assert failed == "failed 2 of 2 times: len(draws) == 4"
