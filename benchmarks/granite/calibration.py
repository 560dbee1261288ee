"""GPTQ after each way to calibrate, and the memory that calibration takes."""

import json
import runpy
import subprocess
import sys
import time
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks.granite.common import LENGTH, MODEL, ROOT, evaluate, load, sequences, texts, write
from moe_ref import hf
from moe_ref.control import calibrate

GPTQ = runpy.run_path(str(ROOT / "examples/pytorch/gptq.py"))


def quantize(resume=False):
    model, (first, second, code) = hf.convert(load()), texts()
    batches = list(sequences(first, 16))
    held_out = {"manual": sequences(second, 12), "code": sequences(code, 12)}
    references = {name: {} for name in held_out}
    layers = {name: m.moe for name, m in model.named_modules() if hasattr(m, "moe")}
    results = {"layers": len(layers), "calibration_tokens": len(batches) * LENGTH}
    results |= {"sequence_length": LENGTH, "bits": 4, "group_size": GPTQ["GROUP"]}

    methods = {"native": "native", "bypass": "bypass", "override_16": 16}
    folder, path = snapshot_download(MODEL), ROOT / "docs/data/granite_quantize.json"
    done = results["methods"] = json.loads(path.read_text())["methods"] if resume else {}
    for method in ("unquantised", *(m for m in ("round_to_nearest", *methods) if m not in done)):
        result, start = {}, time.process_time()
        for name, layer in layers.items():
            layer.experts.load_state_dict(hf.load_experts(folder, name))
            for weight in layer.experts.parameters() if method == "round_to_nearest" else ():
                weight.copy_(GPTQ["round_to_nearest"](weight))
        if method in methods:
            reports = calibrate(model, batches, GPTQ["quantize_layer"], routing=methods[method])
            result["rows"] = [report.rows.tolist() for report in reports.values()]
            result["starved"] = sum(len(report.starved) for report in reports.values())
            result["cpu_seconds"] = round(time.process_time() - start)
        for name, tokens in held_out.items():
            result[name] = evaluate(model, tokens, references[name])
        if done.setdefault(method, result) != result:
            raise SystemExit("the unquantised model scores otherwise than it did; start afresh")
        write("quantize", results)
        print(method, {name: sum(result[name]["kl"]) / 12 for name in held_out}, flush=True)


def resident_mib(field):
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return int(status[field].split()[0]) / 1024


def memory_of_one(wait):
    model = hf.convert(load(num_hidden_layers=3))
    batches = list(sequences(texts()[0], 4))
    model(batches[0])
    Path("/proc/self/clear_refs").write_text("5")  # Linux: forget the peak that loading set
    before = resident_mib("VmRSS")
    calibrate(model, batches, GPTQ["quantize_layer"], wait_for_layer_completion=wait)
    print(round(resident_mib("VmHWM") - before))


def memory():
    peaks = {}
    for mode in ("wait", "overlap"):  # a process for each, so that neither inherits a heap
        command = [sys.executable, "-m", "benchmarks.granite", f"memory-{mode}"]
        output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
        peaks[mode] = int(output.split()[-1])
    write("memory", {"layers": 3, "calibration_tokens": 4 * LENGTH, "peak_extra_rss_mib": peaks})
