"""examples/pytorch/finetune.py, pointed at a model folder and a text file."""

import runpy
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.hf.checkpoint.test_whole_model import rounded
from tests.tiny_models import assert_all_near, gradients, tiny, tokens, transformers

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore:`gradient_checkpointing")
SCRIPT = Path(__file__).parents[2] / "examples/pytorch/finetune.py"
TEXT = "Où est le café?\nIci.\n" * 20


def save_model(family, folder):
    from tokenizers import Tokenizer, models

    letters = Tokenizer(models.BPE({letter: n for n, letter in enumerate(sorted(set(TEXT)))}, []))
    transformers.PreTrainedTokenizerFast(tokenizer_object=letters).save_pretrained(folder)
    tiny(family).save_pretrained(folder)


@pytest.fixture
def finetune(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_model("glm4_moe", "model")
    Path("text").write_text(TEXT, encoding="utf-8")

    def run(arguments):
        short = "--steps 4 --length 16 --batch 2 --rank 2 --lr 1e-2 --save-every 2"
        monkeypatch.setattr(sys, "argv", ["finetune.py", *short.split(), *arguments.split()])
        runpy.run_path(str(SCRIPT), run_name="__main__")

    return run


@pytest.mark.finding
def test_it_learns_resumes_and_writes_what_stock_loads(finetune, capsys):
    finetune("model text")
    before, _, after = capsys.readouterr().out.split("held-out loss ")[1].split(";")[0].split()
    adapter = load_file("adapter/adapter_model.safetensors")
    for part in ("q_proj.lora_A", "experts.lora_B", "e_score_correction_bias"):
        assert any(part in key for key in adapter)
    ids = torch.tensor(transformers.AutoTokenizer.from_pretrained("model")(TEXT).input_ids)
    held_out = ids[: len(ids) // 16 * 16].view(-1, 16)[-2:]
    stock = peft.PeftModel.from_pretrained(tiny("glm4_moe"), "adapter").merge_and_unload()
    close = 5e-2 if torch.cuda.is_available() else 2e-4  # on a GPU the script trains in bf16
    assert stock(held_out, labels=held_out).loss.item() == pytest.approx(float(after), abs=close)
    assert float(after) < float(before)

    Path("text").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-16"))  # as Notepad saves it
    Path("again").mkdir()
    Path("adapter/checkpoint-2").rename("again/checkpoint-2")
    finetune("model text --out again --resume --encoding utf-16")
    assert_all_near(load_file("again/adapter_model.safetensors"), adapter)


def test_one_flag_trains_on_quantised_experts(finetune, capsys):
    finetune("model text --quantize nvfp4 --steps 2 --accumulate 2")
    before, _, after = capsys.readouterr().out.split("held-out loss ")[1].split(";")[0].split()
    ids = torch.tensor(transformers.AutoTokenizer.from_pretrained("model")(TEXT).input_ids)
    held_out = ids[: len(ids) // 16 * 16].view(-1, 16)[-2:]
    stock = peft.PeftModel.from_pretrained(rounded(tiny("glm4_moe"), "nvfp4"), "adapter")
    close = 5e-2 if torch.cuda.is_available() else 2e-4
    assert stock(held_out, labels=held_out).loss.item() == pytest.approx(float(after), abs=close)
    assert after != before


@pytest.mark.parametrize(
    ("family", "options"),
    [("granitemoe", {"logits_scaling": 3.0}), ("gemma4_text", {"final_logit_softcapping": 0.5})],
)
def test_the_chunked_loss_is_the_models_own(family, options):
    model, ids, found = tiny(family, **options), tokens(2, 6), []
    labels = ids.where(ids % 3 > 0, -100)
    for _ in range(2):
        (loss := model(ids, labels=labels).loss).backward()
        share = model(ids, labels=labels, num_items_in_batch=50).loss
        found.append(gradients(model) | {"loss": loss, "share": share})
        if len(found) == 1:
            runpy.run_path(str(SCRIPT))["chunk_the_loss"](model, tokens=4)
    assert_all_near(*found, 1e-4)
    model.lm_head.register_forward_hook(lambda module, args, logits: 2 * logits)
    with pytest.raises(ValueError, match="transforms its logits"):
        model(ids, labels=ids)


@pytest.mark.parametrize("family", ["gpt_oss", "nemotron_h", "gemma4_text"])
def test_each_part_can_be_adapted(family):
    lora_config = runpy.run_path(str(SCRIPT))["lora_config"]
    for part, words in (("attention", "_proj"), ("experts", "experts"), ("router", "gate router")):
        model = tiny(family)
        model = peft.get_peft_model(model, lora_config(model, [part], 2))
        model(ids := torch.tensor([[1, 2, 3]]), labels=ids).loss.backward()
        learning = [n for n, p in model.named_parameters() if p.grad is not None and p.grad.any()]
        assert learning and all(any(word in name for word in words.split()) for name in learning)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("model missing", "No such file"),
        ("model latin", "is not UTF-8 text .* --encoding"),
        ("model unmarked", "NUL bytes.* --encoding"),
        ("model text --encoding klingon", "unknown encoding"),
        ("model text --length 400", "must fill two sequences"),
        ("model text --aux-loss -1", "aux_loss"),
        ("model text --resume", "found none"),
        ("model text --out used", "holds an earlier run"),
    ],
)
def test_bad_input(finetune, arguments, message):
    Path("latin").write_bytes(TEXT.encode("latin-1"))
    Path("unmarked").write_bytes("valid as UTF-8".encode("utf-16-le"))
    Path("used/checkpoint-1").mkdir(parents=True)
    with pytest.raises(SystemExit, match=message):
        finetune(arguments)
