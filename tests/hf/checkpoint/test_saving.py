"""A `save_pretrained` that fails leaves things as they were, on disk and in memory."""

import copy
import errno
import gc
import itertools
import json
import os
import pickle
import shutil
import subprocess
import sys
import weakref
from unittest.mock import Mock

import pytest
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from moe_ref import hf
from moe_ref.hf.checkpoint.folder import staged
from moe_ref.weights import Quantized
from moe_ref.weights.parameter import frozen, unwrap
from tests.hf.checkpoint.test_whole_model import IDS, SIZES, quantized_in, stock
from tests.tiny_models import (
    assert_all_near,
    assert_near,
    lora,
    tiny,
    transformers,
)

ONE_FILE, SHARDS = "1GB", "150kB"
OWN_FILES = {"notes.txt": b"mine", "tokenizer.json": b"{}", "runs/model.safetensors": b"a run"}
LAYOUTS = pytest.mark.parametrize(
    ("old", "new"), list(itertools.product([ONE_FILE, SHARDS], repeat=2))
)
FULL_DISK = OSError(errno.ENOSPC, "No space left on device")


def contents(folder):
    paths = folder.rglob("*")
    return {str(p.relative_to(folder)): p.is_file() and p.read_bytes() for p in paths}


def source(folder, shard_size=ONE_FILE, format=None):
    """A model's folder with some of the user's files, and that model, changed by training."""
    tiny("mixtral", **SIZES, num_hidden_layers=1).save_pretrained(folder, max_shard_size=shard_size)
    (folder / "runs").mkdir()
    for name, data in OWN_FILES.items():
        (folder / name).write_bytes(data)
    model = hf.load_model(folder, format)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data = weight.data + 1
    return model


def before_each_change(monkeypatch, action):
    """Call ``action`` with a running number before each call that changes or flushes a file."""
    counter, busy = itertools.count(), []

    def wrap(original):
        def wrapper(*args, **kwargs):
            if not busy:
                busy.append(True)
                try:
                    action(next(counter))
                finally:
                    busy.pop()
            return original(*args, **kwargs)

        return wrapper

    for name in ("replace", "link", "fsync"):
        monkeypatch.setattr(os, name, wrap(getattr(os, name)))


def is_same(model, state):
    return all(torch.equal(t + 0, state[key] + 0) for key, t in model.state_dict().items())


@LAYOUTS
@pytest.mark.parametrize(("format", "error"), [(None, KeyboardInterrupt()), ("nvfp4", FULL_DISK)])
def test_an_error_at_any_step_changes_nothing(old, new, format, error, tmp_path, monkeypatch):
    model = source(tmp_path, old, format)
    before, config = contents(tmp_path), model.config.to_dict()
    for step in itertools.count():

        def fail(number, step=step):
            if number == step:
                raise error

        with monkeypatch.context() as patch:
            before_each_change(patch, fail)
            patch.setattr(shutil, "copy2", Mock(side_effect=error))  # used if a link fails
            try:
                model.save_pretrained(tmp_path, max_shard_size=new)
                break
            except type(error):
                assert contents(tmp_path) == before and model.config.to_dict() == config
    assert step > 8 and is_same(hf.load_model(tmp_path), model.state_dict())
    model.save_pretrained(fresh := tmp_path / "runs/fresh", max_shard_size=new)
    saved = contents(fresh)
    shutil.rmtree(fresh)
    assert contents(tmp_path) == saved | OWN_FILES | {"runs": False}  # nothing old is left


@LAYOUTS
@pytest.mark.parametrize("format", [None, "fp8_block"])
def test_at_every_step_the_folder_holds_a_whole_model(old, new, format, tmp_path, monkeypatch):
    """A kill leaves the folder as it is at that moment, so we copy the folder at each step."""
    folder = tmp_path / "model"
    model, old_state = source(folder, old, format), copy.deepcopy(stock(folder).state_dict())
    with monkeypatch.context() as patch:
        before_each_change(patch, lambda step: shutil.copytree(folder, tmp_path / f"{step:03}"))
        model.save_pretrained(folder, max_shard_size=new)
    is_new = []
    for killed in sorted(tmp_path.glob("[0-9]*")):
        is_new.append(not is_same(found := hf.load_model(killed), old_state))
        assert is_same(found, model.state_dict() if is_new[-1] else old_state)
        options = {"dtype": torch.float32}
        if format and is_new[-1]:  # or with a GPU, stock transformers would keep the FP8 codes
            options["quantization_config"] = transformers.FineGrainedFP8Config(dequantize=True)
        assert_all_near(stock(killed, **options).state_dict(), found.state_dict(), 2**-8)
        assert OWN_FILES.items() <= contents(killed).items()
    assert is_new == sorted(is_new) and set(is_new) == {False, True}

    before = contents(killed)  # the last copy, whose config points into the staging folder
    with pytest.raises(KeyboardInterrupt), staged(killed):
        raise KeyboardInterrupt
    assert contents(killed) == before
    found.save_pretrained(killed, max_shard_size=new)
    assert contents(killed).keys() == contents(folder).keys()


KILL = """
import os, pickle, shutil, signal, sys
model, folder = pickle.load(open(sys.argv[1], "rb")), sys.argv[2]
for step in range(0, 12, 2):
    shutil.copytree(folder, f"{folder}{step}")
    if not os.fork():
        replace, calls = os.replace, iter(range(99))
        os.replace = lambda *p: os.kill(os.getpid(), 9) if next(calls) == step else replace(*p)
        model.save_pretrained(f"{folder}{step}", max_shard_size="10kB")
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.wait()[1]) == -signal.SIGKILL
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_real_kill_of_a_process_that_unpickled_the_model(tmp_path):
    model = source(folder := tmp_path / "model", SHARDS, "int4")
    (tmp_path / "pickle").write_bytes(pickle.dumps(model))
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    subprocess.run(
        [sys.executable, "-c", KILL, tmp_path / "pickle", folder], check=True, env=environment
    )
    assert is_same(hf.load_model(tmp_path / "model0"), stock(folder).state_dict())
    for step in range(2, 12, 2):
        assert is_same(hf.load_model(tmp_path / f"model{step}"), model.state_dict())
    model.save_pretrained(tmp_path / "model0")
    assert not list((tmp_path / "model0").glob(".*"))  # the next save cleans up


def fails_on_a_full_disk(save, size=4000):
    """Run ``save`` while the system refuses to let any file grow past ``size`` bytes."""
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    transformers.logging.disable_progress_bar()  # pytest keeps the output in a file too
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        save()
    except SafetensorError as error:
        return "too large" in str(error)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        transformers.logging.enable_progress_bar()
    return False


def test_a_failed_save_leaves_no_new_folder_and_an_adapter_as_it_was(tmp_path):
    model = source(tmp_path / "model", format="int4")
    assert fails_on_a_full_disk(lambda: model.save_pretrained(tmp_path / "new/deeper"))
    assert not (tmp_path / "new").exists()
    (model := lora(model, r=8)).save_pretrained(adapter := tmp_path / "adapter")
    (adapter / "README.md").write_text("My own card")
    before = contents(adapter)
    assert fails_on_a_full_disk(lambda: model.save_pretrained(adapter), 10_000)
    assert contents(adapter) == before
    model.save_pretrained(adapter)
    assert "My own card" in (adapter / "README.md").read_text()


def test_without_hard_links_and_over_symbolic_links(tmp_path, monkeypatch):
    """A snapshot in the hub's cache consists of links to files that other snapshots share."""
    model, folder = source(tmp_path / "blobs", SHARDS, "int4"), tmp_path / "snapshot"
    folder.mkdir()
    for path in (tmp_path / "blobs").glob("*.*"):
        (folder / path.name).symlink_to(f"../blobs/{path.name}")
    blobs = contents(tmp_path / "blobs")

    def unsupported(*args, **kwargs):
        raise OSError(errno.EPERM, "no hard links here")

    monkeypatch.setattr(os, "link", unsupported)
    model.save_pretrained(folder)
    assert is_same(hf.load_model(folder), model.state_dict())
    assert contents(tmp_path / "blobs") == blobs


def test_no_file_of_the_old_model_stays_to_be_read_instead(tmp_path):
    model = source(tmp_path, SHARDS, "int4")
    index = tmp_path / "model.safetensors.index.json"
    for shard in list(tmp_path.glob("model-*")):  # as Qwen3.5's shards are named
        index.write_text(index.read_text().replace(shard.name, f"part.{shard.name}"))
        shard.rename(tmp_path / f"part.{shard.name}")
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    (tmp_path / "config.json").chmod(0o600)
    model.save_pretrained(tmp_path)
    expected = {"config.json", "generation_config.json", "model.safetensors", "runs", *OWN_FILES}
    assert contents(tmp_path).keys() == expected
    assert (tmp_path / "config.json").stat().st_mode & 0o777 == 0o600


def test_a_save_in_progress_survives_another_to_the_same_folder(tmp_path):
    model = source(tmp_path)
    with staged(tmp_path) as staging:
        (staging / "slow.txt").write_text("written")
        model.save_pretrained(tmp_path)
    assert (tmp_path / "slow.txt").exists() and not list(tmp_path.glob(".*"))


@pytest.mark.parametrize("format", [None, "nvfp4"])
def test_a_given_state_dict_is_what_is_saved(format, tmp_path):
    model = source(tmp_path / "model", format=format)
    state = model.state_dict() | {"lm_head.weight": torch.zeros_like(model.lm_head.weight)}
    model.save_pretrained(tmp_path / "saved", True, state)
    assert state.keys() == model.state_dict().keys() and model.lm_head.weight.any()
    assert is_same(found := hf.load_model(tmp_path / "saved"), state)
    assert quantized_in(found).keys() == quantized_in(model).keys()

    # Dequantised experts go back into the layout of the source, which every loader knows.
    model.save_pretrained(tmp_path / "saved", state_dict={k: t + 0 for k, t in state.items()})
    assert is_same(stock(tmp_path / "saved"), state)
    files = [load_file(tmp_path / name / "model.safetensors") for name in ("saved", "model")]
    assert files[0].keys() == files[1].keys()
    assert "quantization_config" not in json.loads((tmp_path / "saved/config.json").read_text())


def test_copies_save_their_own_weights_and_nothing_keeps_a_model_alive(tmp_path):
    model = source(tmp_path / "model", format="int4")
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        other.lm_head.weight.data.normal_()
        other.save_pretrained(tmp_path / "saved")
        assert is_same(hf.load_model(tmp_path / "saved"), other.state_dict())
    model.model.save_pretrained(tmp_path / "saved")  # the model without its head
    assert is_same(hf.load_model(tmp_path / "saved"), model.model.state_dict())
    gc.collect()
    reference = weakref.ref(model)
    del model
    assert reference() is None


def test_a_converted_model_and_an_adapter_that_transformers_added(tmp_path):
    peft, model = pytest.importorskip("peft"), source(tmp_path / "model", format="nvfp4")
    hf.convert(copy.deepcopy(model)).save_pretrained(tmp_path / "converted")
    assert is_same(hf.load_model(tmp_path / "converted"), model.state_dict())

    model = hf.load_model(tmp_path / "converted")
    model.add_adapter(peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    model.save_pretrained(tmp_path / "adapter")
    assert_near(hf.load_model(tmp_path / "adapter")(IDS).logits, model(IDS).logits)


@pytest.mark.parametrize("with_adapter", [False, True])
def test_trainer_saves_checkpoints_and_the_model(with_adapter, tmp_path):
    source(tmp_path / "model")
    model = hf.load_model(tmp_path / "model", "nvfp4" if with_adapter else None)
    model = lora(model) if with_adapter else model
    arguments = transformers.TrainingArguments(
        tmp_path / "run", max_steps=2, save_steps=1, use_cpu=True, report_to=[], learning_rate=0.01
    )
    data = [{"input_ids": ids, "labels": ids} for ids in IDS]
    (trainer := transformers.Trainer(model, arguments, train_dataset=data)).train()
    trainer.save_model()
    for folder in (tmp_path / "run", tmp_path / "run/checkpoint-2"):
        found = hf.load_model(folder, "nvfp4" if with_adapter else None)
        assert_near(found(IDS).logits, model.eval()(IDS).logits)


def test_a_rank_that_does_not_save_touches_nothing(tmp_path):
    model = source(tmp_path, format="nvfp4")
    before = contents(tmp_path)
    model.save_pretrained(tmp_path, is_main_process=False)
    lora(model).save_pretrained(tmp_path, is_main_process=False)
    assert contents(tmp_path) == before


def test_what_would_be_misread_is_refused(tmp_path):
    plain, model = source(tmp_path / "model"), hf.load_model(tmp_path / "model", "nvfp4")
    plain.save_pretrained(tmp_path / "model", variant="trained")
    assert is_same(stock(tmp_path / "model", variant="trained"), plain.state_dict())
    (adapted := lora(copy.deepcopy(plain))).save_pretrained(tmp_path / "adapter")
    uneven = copy.deepcopy(model)
    experts = uneven.model.layers[0].mlp.experts
    weight = unwrap(experts.down_proj)
    parts = (weight.codes, weight.scales, weight.block, torch.rand(weight.row_scales.shape))
    experts.down_proj = frozen(Quantized("nvfp4", *parts), torch.float32)
    before = contents(tmp_path)
    for each, folder, options, message in [
        (adapted.get_base_model(), "model", {}, "contains PEFT's layers"),
        (plain, "adapter", {}, "holds an adapter"),
        (
            model,
            "model",
            {"variant": "small"},
            "neither the variant nor that model may be quantised",
        ),
        (plain, "model", {"distributed_checkpoint": True}, "needs a folder without a model"),
        (uneven, "model", {}, "no published layout .* its row_scales"),
    ]:
        with pytest.raises(ValueError, match=message):
            each.save_pretrained(tmp_path / folder, **options)
    with pytest.raises(FileExistsError):  # transformers only logs this, and saves nothing
        plain.save_pretrained(tmp_path / "model/notes.txt")
    assert contents(tmp_path) == before
