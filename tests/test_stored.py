"""What the release 5dc4e63 saved opens whole, and computes what it computed then.

Never regenerate these files: they stand for what users have saved. They were written by
``fixtures/write_5dc4e63.py``. These tests use public names only, as a user's program would.
"""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from moe_ref import BalanceConfig, hf
from tests.tiny_models import assert_near, transformers

RELEASE = Path(__file__).parent / "fixtures" / "5dc4e63"
OUTPUTS = load_file(RELEASE / "outputs.safetensors")
FORMAT_OF_FOLDER = {
    "fp8_block": "fp8_block",
    "fp8_row": "fp8_row",
    "mxfp4": "mxfp4",
    "nvfp4": "nvfp4",
    "int4": "int4",
    "gpt_oss": "mxfp4",
    "deepseek_v4": "mxfp4",
    "w1_w3_w2": "int4",
    "granite": "nvfp4",
}


@torch.no_grad()
def logits_of(model):
    return model.eval()(OUTPUTS["input_ids"]).logits


@pytest.mark.parametrize(("folder", "format"), FORMAT_OF_FOLDER.items())
def test_a_quantised_model_stays_quantised_and_gives_its_logits(folder, format):
    model = hf.load_model(RELEASE / folder)  # which raises if a tensor is missing or left unread
    experts = [p for name, p in model.named_parameters() if name.endswith("_proj") and p.ndim == 3]
    assert len(experts) == 2 and all(f"PackedWeight({format}," in repr(p) for p in experts)
    assert_near(logits_of(model), OUTPUTS[folder])


def test_the_state_dict_of_a_quantised_layer_gives_its_output():
    """``torch.save`` pickles, so the file names the class ``PackedWeight`` and its module."""
    layer = hf.load_layer(RELEASE / "mxfp4", "model.layers.0.mlp")  # other weights, same sizes
    layer.load_state_dict(torch.load(RELEASE / "layer_nvfp4.pt", weights_only=False), assign=True)
    assert_near(layer(OUTPUTS["x"]).output, OUTPUTS["layer"])


@pytest.mark.parametrize(
    ("adapter", "prepare", "has_biases"),
    [
        pytest.param("adapter_with_biases", lambda model: model, True, id="stock PEFT"),
        pytest.param("adapter_with_biases", hf.use_backend, True, id="use_backend"),
        pytest.param("adapter_for_converted", hf.convert, False, id="convert"),
        pytest.param("adapter_for_converted_with_biases", hf.convert, True, id="convert, biases"),
    ],
)
def test_an_adapter_loads_every_tensor_and_gives_its_logits(adapter, prepare, has_biases):
    peft = pytest.importorskip("peft")
    base = prepare(transformers.AutoModelForCausalLM.from_pretrained(RELEASE / "base"))
    model = peft.PeftModel.from_pretrained(base, RELEASE / adapter)
    assert_near(logits_of(model), OUTPUTS[adapter])

    # PEFT passes over a key that it does not know, so look for each stored tensor in the model.
    stored = load_file(RELEASE / adapter / "adapter_model.safetensors")
    loaded = [*model.parameters(), *model.buffers()]
    assert any(key.endswith("bias") for key in stored) == has_biases
    for key, tensor in stored.items():
        assert tensor.any() and any(map(tensor.equal, loaded)), key


@pytest.mark.parametrize("name", ["peft", "add_adapter", "converted"])
def test_a_trainer_checkpoint_resumes_to_the_end_of_its_run(name, tmp_path):
    """The state of "peft" has an earlier step's biases, and "add_adapter" has them only there."""
    peft = pytest.importorskip("peft")
    model = transformers.AutoModelForCausalLM.from_pretrained(RELEASE / "base")
    base = logits_of(model)
    lora = peft.LoraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM")
    if name == "peft":
        model = peft.get_peft_model(hf.use_backend(model), lora)
    elif name == "add_adapter":
        hf.use_backend(model).add_adapter(lora)
    else:
        hf.convert(model)
    settings = {"max_steps": 4, "learning_rate": 0.02, "use_cpu": True}
    transformers.Trainer(
        model,
        transformers.TrainingArguments(str(tmp_path), **settings),
        train_dataset=[{"input_ids": row, "labels": row} for row in OUTPUTS["input_ids"]],
        callbacks=[hf.BalanceCallback(BalanceConfig(bias_rate=0.1))],
    ).train(resume_from_checkpoint=str(RELEASE / "checkpoints" / name))
    assert_near(logits_of(model), load_file(RELEASE / "checkpoints/logits.safetensors")[name], 1e-4)
    if name != "converted":
        (model.unload if name == "peft" else model.disable_adapters)()
        assert_near(logits_of(model), base)
