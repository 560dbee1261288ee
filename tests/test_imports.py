"""What importing the package loads. Each check needs an interpreter of its own."""

import subprocess
import sys
from pathlib import Path

import pytest

import moe_ref


def run(code):
    root = Path(moe_ref.__file__).parents[1]
    result = subprocess.run([sys.executable, "-c", code], cwd=root, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_configs_load_no_framework():
    loaded = run(
        "import sys, moe_ref\n"
        "moe_ref.MoEConfig(8, 4, 4, 2).to_dict(), dir(moe_ref)\n"
        "print(*sys.modules)"
    )
    assert not {"torch", "triton", "jax", "transformers"} & set(loaded.split())


def test_the_layer_trains_where_triton_is_missing():
    message = run("""
import sys
sys.modules.update(triton=None, jax=None, transformers=None)  # importing one now fails
import torch, moe_ref

device = "cuda" if torch.cuda.is_available() else "cpu"
config, x = moe_ref.MoEConfig(8, 4, 4, 2), torch.randn(5, 8, device=device)
layer = moe_ref.MoELayer(config, device=device)
output = layer(x).output
moe_ref.router_weight_multiply(output, x[:, 0]).sum().backward()
assert all(p.grad.any() for p in layer.parameters())
try:
    moe_ref.MoELayer(config, "triton", device=device)(x)
except ValueError as error:
    print(error)
""")
    assert "backend='triton' cannot run: it needs Triton" in message


def test_recording_a_plain_layer_loads_neither_hf_nor_transformers():
    loaded = run("""
import sys, torch, moe_ref
layer = moe_ref.MoELayer(moe_ref.MoEConfig(8, 4, 4, 2))
with moe_ref.record_routing(layer):
    layer(torch.randn(5, 8))
print(*sys.modules)
""")
    assert not {"moe_ref.hf", "transformers", "peft"} & set(loaded.split())


def test_hf_imports_and_upcycles_where_transformers_is_missing():
    run("""
import sys
sys.modules.update(transformers=None, peft=None)
from torch import nn
from moe_ref import hf
hf.upcycle(nn.Sequential(nn.Linear(8, 4), nn.ReLU(), nn.Linear(4, 8)), 4, 2)
""")


USE_OURS = """
import torch, moe_ref, moe_ref.hf
layer = moe_ref.MoELayer(moe_ref.MoEConfig(8, 4, 4, 2))
with moe_ref.record_routing(layer):
    layer(torch.randn(5, 8))
"""
IMPORT_THEIRS = "import peft, transformers.integrations.peft, transformers.modeling_utils\n"
CHECK_PATCHES = """
import pathlib, sys
import transformers

def patched():
    # The functions and methods of PEFT and transformers whose code is in our package.
    found, ours = set(), str(pathlib.Path(moe_ref.__file__).parent)
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in ("peft", "transformers"):
            classes = [each for each in vars(module).values() if issubclass(type(each), type)]
            for owner in (module, *classes):
                for key, value in vars(owner).items():
                    value = value.__func__ if type(value) in (classmethod, staticmethod) else value
                    if type(value) is type(patched) and value.__code__.co_filename.startswith(ours):
                        found.add(f"{owner.__name__}.{key}")
    return found

owners = [getattr(finder, "__module__", "") for finder in sys.meta_path]
assert not any(owner.startswith("moe_ref") for owner in owners), owners
assert patched() == set(), patched()

# The backend can be selected by name, which patches nothing either.
config = transformers.MixtralConfig(
    vocab_size=8, hidden_size=64, intermediate_size=8, num_hidden_layers=1
)
model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="moe_ref")
model(torch.tensor([[1, 2]]))
assert hasattr(model.model.layers[0].mlp.experts, "_moe_ref_recognised") and not patched()

lora = peft.tuners.lora.layer.ParamWrapper
original = lora._activate_lora
moe_ref.hf.use_backend(moe_ref.hf.use_backend(model))
wrapped = patched()
assert {"ParamWrapper._activate_lora", "PeftModel.load_adapter"} < wrapped, wrapped
assert lora._activate_lora.__wrapped__ is original
assert not hasattr(peft.PeftModel.load_adapter.__wrapped__, "__wrapped__")  # once only
moe_ref.hf.convert(model)
assert patched() == wrapped, patched()
moe_ref.hf.BalanceCallback(moe_ref.BalanceConfig())
assert patched() == wrapped | {"Trainer.train"}, patched()
"""


@pytest.mark.parametrize("ours_first", [True, False])
def test_importing_patches_no_other_library(ours_first):
    pytest.importorskip("peft")
    unchanged = "import sys; finders = list(sys.meta_path)\n{}assert sys.meta_path == finders\n"
    # transformers adds a finder of its own, so the lists can be compared only once it is imported.
    start = USE_OURS + IMPORT_THEIRS if ours_first else IMPORT_THEIRS + unchanged.format(USE_OURS)
    run(start + CHECK_PATCHES)


def test_every_public_name_resolves():
    assert all(getattr(moe_ref, name).__name__ == name for name in moe_ref.__all__)
    assert set(moe_ref.__all__) <= set(dir(moe_ref))
    with pytest.raises(AttributeError, match="has no attribute 'MoeLayer'"):
        moe_ref.MoeLayer  # noqa: B018
