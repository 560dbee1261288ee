"""Other seeds and other CPU kernels, which stand in for other people's machines.

`python checks/variations.py NAME COMMAND...` runs a command under one of them. That is what
`VARIATION=NAME` does to a make target.
"""

import os
import platform
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# PyTorch's own kernels, MKL's and oneDNN's matmuls, and XLA. Each is only ever lowered.
SCALAR = {"ATEN_CPU_CAPABILITY": "default"}
AVX2 = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_CBWR": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
}
SSE = SCALAR | {"MKL_CBWR": "COMPATIBLE", "ONEDNN_MAX_CPU_ISA": "SSE41"}
if platform.machine() != "x86_64":
    AVX2, SSE = {}, SCALAR

VARIATIONS = {  # the kernels, and what is added to every seed
    "default": ({}, 0),
    "scalar": (SCALAR, 0),
    "avx2": (AVX2, 0),
    "seed1": ({}, 1000),
    "seed2": ({}, 2000),
    "seed3": ({}, 3000),
    "scalar-seed4": (SCALAR, 4000),
    "avx2-seed5": (AVX2, 5000),
    "sse-seed6": (SSE, 6000),
}


def shifting_seeds(shift):
    """The variables that add this to every seed, in any Python that starts with them."""
    path = [str(Path(__file__).resolve().with_name("seeds")), os.environ.get("PYTHONPATH")]
    return {"SEED_SHIFT": str(shift), "PYTHONPATH": os.pathsep.join(filter(None, path))}


def environment(name):
    kernels, shift = VARIATIONS[name]
    env = os.environ | kernels
    if kernels:  # torch.compile's cache would hand it code that was made for other instructions
        env["TORCHINDUCTOR_CACHE_DIR"] = str(ROOT / "_build/inductor" / name)
    return env | shifting_seeds(shift) if shift else env


if __name__ == "__main__":
    name, *command = sys.argv[1:] or [""]
    if name not in VARIATIONS or not command:
        sys.exit(f"give one of {', '.join(VARIATIONS)}, and then a command; got {sys.argv[1:]}")
    os.execvpe(command[0], command, environment(name))
