"""Run a training program unchanged, and time its steps from inside transformers' `Trainer`.

    python timed_run.py RESULT.json CAP_GIB STEPS PROGRAM.py ARGUMENTS...

It imports nothing from moe_ref, so PYTHONPATH decides which release of the package the program
gets. The first steps warm up, the next STEPS are timed, and the last are profiled. The program is
then stopped.
"""

import json
import runpy
import sys
import time
from pathlib import Path

import torch
import transformers

WARM_UP, PROFILED = 3, 2
PAD = 0  # one_card.py gives this id to the padding token and to no word


def now():
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def gpu_seconds(profile):
    on_gpu = (e for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA)
    return sum(e.device_time_total for e in on_gpu if not e.is_user_annotation) / 1e6


def main():
    result, cap_gib, steps, *program = sys.argv[1:]
    steps, on_gpu = int(steps), torch.cuda.is_available()
    if on_gpu:
        whole = torch.cuda.get_device_properties(0).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, float(cap_gib) * 2**30 / whole))
    kind = torch.profiler.ProfilerActivity
    profile = torch.profiler.profile(activities=[kind.CUDA if on_gpu else kind.CPU])
    training_step, tokens, times = transformers.Trainer.training_step, [], []

    def timed_step(trainer, model, inputs, *args, **kwargs):
        """The time between two calls is a whole step, with the optimiser and the data loader."""
        step, ids = len(tokens), inputs["input_ids"]
        tokens.append((ids != PAD).sum())
        if step == 0 and on_gpu:
            torch.cuda.reset_peak_memory_stats()
        if step in (WARM_UP, WARM_UP + steps):
            times.append(now())
        if step == WARM_UP + steps:
            profile.start()
        if step < WARM_UP + steps + PROFILED:
            return training_step(trainer, model, inputs, *args, **kwargs)
        now()
        profile.stop()
        seconds, busy = times[1] - times[0], gpu_seconds(profile) / PROFILED
        figures = {
            "rank": trainer.model.peft_config["default"].r,
            "trained_parameters": trainer.model.num_parameters(only_trainable=True),
            "attention": trainer.model.config._attn_implementation,
            "batch": list(ids.shape),
            "tokens_per_second": int(sum(tokens[WARM_UP : WARM_UP + steps])) / seconds,
            "step_ms": 1e3 * seconds / steps,
            "gpu_busy_ms": 1e3 * busy,
            "peak_gib": torch.cuda.max_memory_allocated() / 2**30 if on_gpu else None,
            "peak_reserved_gib": torch.cuda.max_memory_reserved() / 2**30 if on_gpu else None,
        }
        Path(result).write_text(json.dumps(figures))
        raise SystemExit(0)

    transformers.Trainer.training_step, sys.argv = timed_step, program
    runpy.run_path(program[0], run_name="__main__")


if __name__ == "__main__":
    main()
