"""Where the adapters go, and that other loaders find them there."""

import pytest
import torch

from tests.finetune.toys import toy
from tests.tiny_models import (
    assert_near,
    every_family,
    has_experts_interface,
    tiny_of_any_family,
    tokens,
    transformers,
)

# isort: split
import peft

from moe_ref import hf
from moe_ref.cli import main
from moe_ref.finetune.model import load_base, lora_config
from moe_ref.hf.checkpoint.whole_model import ModelLoader


@pytest.mark.parametrize("family", ["gpt_oss", "nemotron_h", "gemma4_text"])
def test_each_part_can_be_adapted(family):
    for part, words in (("attention", "_proj"), ("experts", "experts"), ("router", "gate router")):
        model = toy(family)
        model = peft.get_peft_model(model, lora_config(model, [part], 2))
        model(ids := torch.tensor([[1, 2, 3]]), labels=ids).loss.backward()
        learning = [n for n, p in model.named_parameters() if p.grad is not None and p.grad.any()]
        assert learning and all(any(word in name for word in words.split()) for name in learning)


def with_a_vision_tower():
    kinds = transformers.CONFIG_MAPPING
    found = [name for name in every_family() if "vision_config" in kinds[name].sub_configs]
    return [name for name in found if not name.startswith(("diffusion", "qwen3_omni"))]


@pytest.mark.parametrize("family", with_a_vision_tower())
@torch.no_grad()
def test_an_adapter_for_a_vision_language_model_loads_and_merges(family, tmp_path):
    if not has_experts_interface(original := tiny_of_any_family(family)):
        pytest.skip("the command refuses a model without the experts interface")
    original.save_pretrained(tmp_path / "base")
    model = load_base(ModelLoader(tmp_path / "base", causal_lm=True), None, torch.device("cpu"))
    model = peft.get_peft_model(model, lora_config(model, ["attention", "experts"], 2))
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.normal_(std=0.2)
    model.save_pretrained(adapter := tmp_path / "adapter")
    assert main(["merge", str(adapter), "--out", str(tmp_path / "merged"), "--traceback"]) == 0

    others = [hf.load_model(adapter), type(original).from_pretrained(tmp_path / "merged")]
    if type(original.config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        others.append(peft.AutoPeftModelForCausalLM.from_pretrained(adapter))
    expected = model(input_ids=tokens(1, 6), use_cache=False).logits
    assert not expected.allclose(original(input_ids=tokens(1, 6), use_cache=False).logits, 0.01)
    for other in others:
        assert_near(other(input_ids=tokens(1, 6), use_cache=False).logits, expected, 1e-3)
