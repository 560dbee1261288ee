"""What the tests of ``moe-ref merge`` share. Each test runs in a folder of its own."""

import io
import json
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from moe_ref.cli import main
from tests.hf.checkpoint.test_saving import contents
from tests.tiny_models import (
    lora,
    tiny,
    transformers,
)

peft = pytest.importorskip("peft")

RELEASE = Path(__file__).parents[1] / "fixtures" / "5dc4e63"
AUTO = transformers.AutoModelForCausalLM
BASE, ADAPTER, OUT = Path("base"), Path("adapter"), Path("out")
WEIGHTS = ADAPTER / "adapter_model.safetensors"
BIAS = "model.layers.1.mlp.gate.e_score_correction_bias"


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    verbosity = transformers.logging.get_verbosity()
    yield
    transformers.logging.set_verbosity(verbosity)
    transformers.logging.enable_progress_bar()


def merge(*options, adapter=ADAPTER, out=OUT):
    assert main(["merge", str(adapter), "--out", str(out), *options, "--traceback"]) == 0
    return stored(out)


def refusal(*options, adapter=ADAPTER):
    """The error of a merge that must fail, and leave the folder as it was."""
    before = OUT.exists() and contents(OUT)
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        assert main(["merge", str(adapter), "--out", str(OUT), *options]) == 1
    assert not out.getvalue() and (OUT.exists() and contents(OUT)) == before
    return err.getvalue().splitlines()[-1]


def stored(folder):
    return {k: v for path in folder.glob("*.safetensors") for k, v in load_file(path).items()}


def outline(folder):
    """The file, shape and dtype of each key."""
    files = {path.name: load_file(path) for path in folder.glob("*.safetensors")}
    return {k: (name, v.shape, v.dtype) for name, file in files.items() for k, v in file.items()}


def as_bytes(tensors):
    return {
        k: (v.shape, v.dtype, v.view(-1).view(torch.uint8).tolist()) for k, v in tensors.items()
    }


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(path, changes):
    """``None`` removes a key."""
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()} | changes
    save_file({key: tensor for key, tensor in tensors.items() if tensor is not None}, path)


def save_adapter(model, base=BASE, **options):
    """Save an adapter in which every trainable tensor has changed, and return the PEFT model."""
    model = lora(model, **options)
    for name, weight in model.named_parameters():
        if weight.requires_grad and "lora_" not in name:
            weight.data = weight.data + torch.linspace(0.1, 0.2, weight.shape[-1])
    model.peft_config["default"].base_model_name_or_path = str(base)
    model.save_pretrained(ADAPTER)
    return model


def prepared(family="qwen3_moe", changes=None, **options):
    (model := tiny(family, **changes or {})).save_pretrained(BASE)
    return save_adapter(model, **options)
