"""examples/pytorch/finetune.py, pointed at a model folder and a text file."""

import json
import os
import runpy
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from moe_ref import hf
from moe_ref.parallel import run_ranks
from tests.hf.checkpoint.test_whole_model import rounded
from tests.tiny_models import assert_all_near, gradients, tiny, tokens, transformers

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore:`gradient_checkpointing")
SCRIPT = Path(__file__).parents[2] / "examples/pytorch/finetune.py"
SHORT = "--steps 4 --length 16 --batch 2 --rank 2 --lr 1e-2 --save-every 2"
TEXT = "Où est le café?\nIci.\n" * 20


def save_model(family, folder, seed=0):
    from tokenizers import Tokenizer, models

    letters = Tokenizer(models.BPE({letter: n for n, letter in enumerate(sorted(set(TEXT)))}, []))
    transformers.PreTrainedTokenizerFast(tokenizer_object=letters).save_pretrained(folder)
    tiny(family, seed).save_pretrained(folder)


@pytest.fixture
def finetune(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_model("glm4_moe", "model")
    Path("text").write_text(TEXT, encoding="utf-8")

    def run(arguments, short=SHORT):
        monkeypatch.setattr(sys, "argv", ["finetune.py", *short.split(), *arguments.split()])
        runpy.run_path(str(SCRIPT), run_name="__main__")

    # A killed run has one thread. More would add in another order, and Adam magnifies that.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield run
    torch.set_num_threads(threads)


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
        ("model chat.jsonl", "chat.jsonl holds JSON records"),
        ("model records", "records holds JSON records"),
        ("model list", "list holds JSON records"),
        ("model text --resume", "found none"),
        ("model text --out used --resume", "needs a whole checkpoint"),
        ("model text --out used", "holds an earlier run"),
    ],
)
def test_bad_input(finetune, arguments, message):
    Path("latin").write_bytes(TEXT.encode("latin-1"))
    Path("unmarked").write_bytes("valid as UTF-8".encode("utf-16-le"))
    chat = {"messages": [{"role": "user", "content": TEXT}]}
    Path("chat.jsonl").write_text(f"{json.dumps(chat)}\n" * 3)
    Path("records").write_text(f"\n{json.dumps(chat)}\r\n" * 3, encoding="utf-8-sig")
    Path("list").write_text(json.dumps([chat], indent=2))
    Path("used/checkpoint-1").mkdir(parents=True)
    with pytest.raises(SystemExit, match=message):
        finetune(arguments)


def test_the_text_is_read_with_line_feeds_and_up_to_its_limit(tmp_path):
    read_text, path = runpy.run_path(str(SCRIPT))["read_text"], tmp_path / "text"
    path.write_bytes(b"[1] {a}\rtwo\r\nthree\n")
    assert read_text(path, "utf-8") == "[1] {a}\ntwo\nthree\n"
    path.write_bytes(b"a" * (32 * 2**20 + 1))
    with pytest.raises(ValueError, match="at most 33,554,432 characters"):
        read_text(path, "utf-8")


def files_in(folder):
    found = (path for path in Path(folder).rglob("[!.]*") if path.is_file())
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in found}


def test_a_resume_is_of_the_same_run_and_leaves_a_finished_one_as_it_is(finetune, capsys):
    finetune("model text")
    before = files_in("adapter")
    save_model("glm4_moe", "other", seed=1)
    Path("reversed").write_text(TEXT[::-1], encoding="utf-8")
    for arguments, message in [
        ("model reversed", "needs the text"),
        ("other text", "needs the model"),
        ("model text --quantize nvfp4", "needs --quantize None, got nvfp4"),
        ("model text --length 8", "needs --length 16, got 8"),
        ("model text --lr 1e-3", "needs --lr 0.01, got 0.001"),
        ("model text --adapt router", "needs --adapt"),
        ("model text --steps 3", "at least the 4 already taken"),
    ]:
        with pytest.raises(SystemExit, match=message):
            finetune(f"{arguments} --resume")
    Path("model").rename("moved")
    finetune("moved text --resume", short="")
    assert "already taken its 4 steps" in capsys.readouterr().out and files_in("adapter") == before

    # The last release stored no settings in its checkpoints.
    state = json.loads((path := Path("adapter/checkpoint-4/trainer_state.json")).read_text())
    del state["stateful_callbacks"]["finetune.py"]
    path.write_text(json.dumps(state))
    finetune("moved text --resume --steps 5")
    weights = "adapter_model.safetensors"
    assert (
        Path("adapter", weights).read_bytes() == Path("adapter/checkpoint-5", weights).read_bytes()
    )


def test_a_resumed_run_saves_as_often_as_before(finetune):
    finetune("model text --save-every 1")
    finetune("model text --resume --steps 6", short="")
    assert sorted(path.name for path in Path("adapter").glob("checkpoint-*")) == [
        "checkpoint-5",
        "checkpoint-6",
    ]


def test_a_run_that_is_killed_while_it_saves_resumes_to_the_same_adapter(finetune):
    finetune("model text --out whole")
    script, folder = str(SCRIPT), os.getcwd()

    def killed_in_the_last_save(rank, world_size):
        def save_half(state, path, save=transformers.TrainerState.save_to_json):
            save(state, path)
            if state.global_step == 4:
                os.truncate(path, 100)
                os.kill(os.getpid(), signal.SIGKILL)

        torch.distributed.destroy_process_group()  # only the process is needed
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
            del os.environ[name]
        os.chdir(folder)
        transformers.TrainerState.save_to_json = save_half
        sys.argv = [script, "model", "text", *SHORT.split()]
        runpy.run_path(script, run_name="__main__")

    with pytest.raises(RuntimeError, match="exit code -9"):
        run_ranks(killed_in_the_last_save, 1)
    # A kill may also come before the state is written, or while the adapter is copied out.
    shutil.copytree("adapter", "earlier")
    Path("earlier/checkpoint-4/trainer_state.json").unlink()
    Path("earlier/checkpoint-4/optimizer.pt").write_bytes(b"PK")
    shutil.copytree("whole/checkpoint-4", "later/checkpoint-4")
    for out in ("adapter", "earlier", "later"):
        finetune(f"model text --resume --out {out}", short="")
        assert_all_near(
            *(load_file(f"{each}/adapter_model.safetensors") for each in (out, "whole"))
        )
        assert Path(out, "adapter_config.json").exists()


def test_a_second_run_is_refused_while_the_first_is_using_the_folder(finetune, monkeypatch):
    def start_another(*args, **kwargs):
        monkeypatch.setattr(transformers.Trainer, "train", lambda *_, **__: pytest.fail("it ran"))
        finetune("model text")

    monkeypatch.setattr(transformers.Trainer, "train", start_another)
    with pytest.raises(SystemExit, match="another run is using adapter"):
        finetune("model text")


def test_a_run_that_diverges_fails_and_keeps_its_last_good_checkpoint(finetune, monkeypatch):
    with pytest.raises(SystemExit, match="loss is not finite"):
        finetune("model text --lr 1e30 --steps 1 --out at_once")
    assert not files_in("at_once")

    finetune("model text --steps 2")
    before, step = files_in("adapter"), transformers.Trainer.training_step

    def poisoned(trainer, model, *args):
        loss = step(trainer, model, *args)
        next(p for p in model.parameters() if p.grad is not None).grad.fill_(torch.nan)
        return loss

    monkeypatch.setattr(transformers.Trainer, "training_step", poisoned)
    with pytest.raises(SystemExit, match="not finite at step 3"):
        finetune("model text --resume --save-every 1")
    assert files_in("adapter") == before


def test_a_quantised_checkpoint_needs_no_flag(finetune, capsys):
    save_model("granitemoe", "granite")
    save_model("granitemoe", "small")
    Path("small/model.safetensors").unlink()
    hf.load_model("granite", "fp8_row").save_pretrained("small")
    finetune("small text --steps 1")
    before = capsys.readouterr().out.split("held-out loss ")[1].split()[0]
    ids = torch.tensor(transformers.AutoTokenizer.from_pretrained("small")(TEXT).input_ids)
    held_out = ids[: len(ids) // 16 * 16].view(-1, 16)[-2:]
    loss = rounded(tiny("granitemoe"), "fp8_row")(held_out, labels=held_out).loss.item()
    assert float(before) == pytest.approx(loss, abs=5e-2 if torch.cuda.is_available() else 2e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model.norm.weight": None}, "missing or of another shape, such as model.norm.weight"),
        ({"model.norm.weight": torch.ones(3)}, "another shape, such as model.norm.weight"),
        ({"lm_head.weight_scale": torch.ones(1)}, "is quantised .* --quantize"),
    ],
)
def test_weights_that_would_be_random_or_unscaled_are_refused(finetune, change, message):
    weights = load_file("model/model.safetensors") | change
    kept = {key: value.clone() for key, value in weights.items() if value is not None}
    save_file(kept, "model/model.safetensors")
    with pytest.raises(SystemExit, match=message):
        finetune("model text")
