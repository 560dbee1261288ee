"""``moe-ref merge``. The oracle is PEFT's own ``merge_and_unload`` on a model that is in memory."""

import json
import os
import shutil
import signal
import subprocess
import sys
from fnmatch import fnmatch
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from moe_ref import hf
from moe_ref.cli import main
from moe_ref.hf.checkpoint import folder as folders
from moe_ref.hf.checkpoint.shards import write_planned
from moe_ref.weights.formats import FORMATS
from tests.hf.checkpoint.test_saving import contents
from tests.hf.checkpoint.test_whole_model import quantized_in, rounded
from tests.tiny_models import (
    assert_all_near,
    assert_near,
    every_family,
    has_experts_interface,
    lora,
    tiny,
    tiny_of_any_family,
    tokens,
    transformers,
)

import huggingface_hub  # isort: skip
from tokenizers import Tokenizer, models  # isort: skip

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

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


@pytest.fixture
def refusal(capsys):
    """Return the error of a merge that must fail and leave the folder as it was."""

    def run(*options, adapter=ADAPTER):
        before = OUT.exists() and contents(OUT)
        capsys.readouterr()
        assert main(["merge", str(adapter), "--out", str(OUT), *options]) == 1
        out, err = capsys.readouterr()
        assert not out and (OUT.exists() and contents(OUT)) == before
        return err.splitlines()[-1]

    return run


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


@pytest.mark.parametrize("family", every_family())
def test_every_family_keeps_its_files_and_equals_pefts_merge(family):
    (model := tiny_of_any_family(family)).save_pretrained(BASE, max_shard_size=200_000)
    original, tied = stored(BASE), model.all_tied_weights_keys
    free = [n for n, _ in model.named_parameters() if n not in {*tied, *tied.values()}]
    linear = {n for n, m in model.named_modules() if type(m) is torch.nn.Linear}
    stacks = [n for n in free if ".experts." in n and model.get_parameter(n).ndim == 3]
    # PEFT would take the name of a dense MLP's matrix for that of the experts' matrices.
    linear = {name for name in linear if not name.endswith(("gate_proj", "up_proj", "down_proj"))}
    modules = [n.removesuffix(".weight") for n in free if n.removesuffix(".weight") in linear]
    if not stacks + modules:
        pytest.skip("every weight is tied")
    adapted = save_adapter(
        hf.use_backend(model) if has_experts_interface(model) else model,
        target_modules=modules[::3],
        target_parameters=stacks,
    )
    merged = merge()
    assert outline(OUT) == outline(BASE)
    adapted.merge_and_unload().save_pretrained("expected")
    expected = stored(Path("expected"))
    assert_all_near(merged, expected, 1e-6)
    same = {key for key in original if expected[key].equal(original[key])}
    assert same < original.keys() and all(merged[key].equal(original[key]) for key in same)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gpt_oss", {"use_rslora": True, "rank_pattern": {"experts.down_proj": 5}}),
        ("gpt_oss", {"target_modules": ["q_proj"], "bias": "all"}),
        ("gpt_oss", {"target_modules": ["q_proj"], "target_parameters": [], "lora_bias": True}),
        ("qwen3_moe", {"target_modules": ["v_proj"], "target_parameters": [], "use_dora": True}),
        ("qwen3_moe", {"target_modules": ["embed_tokens", "lm_head"]}),
        ("qwen3_moe", {"trainable_token_indices": [3, 5]}),
        ("mixtral", {"target_parameters": ["gate.weight"], "alpha_pattern": {"gate.weight": 9}}),
        ("glm4_moe", {"modules_to_save": ["gate", "lm_head", "shared_experts"]}),
        ("glm4_moe", {"modules_to_save": ["mlp.experts"], "target_parameters": ["gate.weight"]}),
    ],
)
def test_pefts_options(family, options):
    prepared(family, **options)
    merge()
    expected = peft.PeftModel.from_pretrained(AUTO.from_pretrained(BASE), ADAPTER)
    logits = expected(tokens(2, 9)).logits
    found = AUTO.from_pretrained(OUT)
    assert_all_near(found.state_dict(), expected.merge_and_unload().state_dict(), 1e-6)
    assert_near(found(tokens(2, 9)).logits, logits, 1e-4)


@pytest.mark.parametrize("has_factors", [True, False], ids=["by expert", "older PEFT"])
def test_bf16_is_rounded_once_and_a_selection_bias_is_not_rounded(has_factors, monkeypatch):
    (model := tiny("glm4_moe").bfloat16()).save_pretrained(BASE)
    model = save_adapter(model.float(), target_modules=["q_proj"])
    exact, bias = BIAS.replace(".1.", ".0."), torch.linspace(1, 1.001, 8)
    biases = {BIAS: bias, exact: torch.arange(8.0)}
    edit_tensors(WEIGHTS, {f"base_model.model.{key}": value for key, value in biases.items()})
    model.merge_and_unload().bfloat16().save_pretrained("expected")
    if not has_factors:
        monkeypatch.delattr(peft.tuners.lora.layer.ParamWrapper, "get_delta_factors", False)
    merged, expected = merge(), stored(Path("expected"))
    assert merged.pop(BIAS).equal(bias) and merged[exact].equal(biases[exact])
    assert {tensor.dtype for tensor in merged.values()} == {torch.bfloat16}
    # The order of an fp32 sum may decide a rare tie. Rounding twice would change one in ten.
    differ = torch.cat([(merged[k] != expected[k]).flatten() for k in merged if k != exact])
    assert differ.float().mean() < 1e-3
    assert AUTO.from_pretrained(OUT).state_dict()[BIAS].equal(bias)


def test_the_last_releases_adapters(refusal):
    shutil.copytree(RELEASE / "base", BASE)
    outputs = load_file(RELEASE / "outputs.safetensors")

    def check(folder, name):
        assert_near(AUTO.from_pretrained(folder)(outputs["input_ids"]).logits, outputs[name])

    for name in ("adapter_for_converted", "adapter_for_converted_with_biases"):
        assert "hf.convert(model)" in refusal(adapter=RELEASE / name)
        model = hf.convert(AUTO.from_pretrained(BASE))
        peft.PeftModel.from_pretrained(model, RELEASE / name).merge_and_unload().save_pretrained(
            name
        )
        check(name, name)
    merge(adapter=RELEASE / "adapter_with_biases")
    check(OUT, "adapter_with_biases")


def test_an_adapter_of_the_text_model_keeps_the_vision_tower():
    tiny_of_any_family("qwen3_5_moe").save_pretrained(BASE)
    model = save_adapter(AUTO.from_pretrained(BASE))
    merged = merge()
    assert outline(OUT) == outline(BASE) and any("visual" in key for key in merged)
    assert_all_near(AUTO.from_pretrained(OUT).state_dict(), model.merge_and_unload().state_dict())


@pytest.mark.parametrize(
    "name", [*FORMATS, "gpt_oss", "deepseek_v4", "w1_w3_w2", "granite"], ids=str
)
def test_a_quantised_base_gives_a_checkpoint_that_stock_transformers_loads(name):
    model = save_adapter(hf.load_model(RELEASE / name).dequantize(), RELEASE / name)
    merged = merge()
    config = json.loads((OUT / "config.json").read_text())
    assert "quantization_config" not in config and config.get("expert_dtype") is None
    found, report = AUTO.from_pretrained(OUT, output_loading_info=True)
    assert not any(report.values())
    assert_all_near(found.state_dict(), model.merge_and_unload().state_dict(), 1e-6)
    AUTO.from_config(found.config).save_pretrained("usual")
    assert merged.keys() == stored(Path("usual")).keys()


def test_a_published_fp8_base_with_multi_token_prediction(refusal):
    tiny_of_any_family("qwen3_moe").bfloat16().save_pretrained("source")
    hf.load_model("source", "fp8_block").save_pretrained(BASE)
    codes, scale = torch.ones(64, 64).to(torch.float8_e4m3fn), torch.full((2, 2), 0.5)
    attention, extra = "model.layers.0.self_attn.q_proj", "mtp.layers.0.mlp.experts.0.up_proj"
    edit(
        BASE / "config.json",
        quantization_config={"quant_method": "fp8", "weight_block_size": [32, 32]},
    )
    for module in (attention, extra, attention.replace("q_", "k_")):
        parts = {"weight": codes, "weight_scale_inv": scale, "input_scale": torch.ones(1)}
        edit_tensors(BASE / "model.safetensors", {f"{module}.{k}": v for k, v in parts.items()})
    with pytest.warns(UserWarning, match="no place"):
        model = hf.load_model(BASE, dtype=torch.float32).dequantize()
    expected = save_adapter(model, target_modules=["q_proj"]).merge_and_unload()
    merged = merge()
    assert merged.keys() == stored(Path("source")).keys() | {f"{extra}.weight"}
    assert {tensor.dtype for tensor in merged.values()} == {torch.bfloat16}
    assert (merged[f"{extra}.weight"] == 0.5).all()
    assert_all_near(AUTO.from_pretrained(OUT).state_dict(), expected.state_dict(), 2**-8)

    merge("--quantize", "nvfp4", out=Path("nvfp4"))
    assert (
        extra in json.loads(Path("nvfp4/config.json").read_text())["quantization_config"]["ignore"]
    )
    shutil.rmtree(OUT)
    edit_tensors(BASE / "model.safetensors", {f"{attention}.weight_zero_point": torch.ones(1)})
    assert "weight_zero_point belongs to a kind of quantisation" in refusal()


@pytest.mark.parametrize(
    ("family", "format"),
    [
        *[("mixtral", format) for format in FORMATS],
        *[(family, "mxfp4") for family in ("gpt_oss", "granitemoe", "ernie4_5_vl_moe")],
        ("qwen3_vl_moe", "fp8_block"),
    ],
)
def test_quantize_writes_what_save_pretrained_writes(family, format):
    (model := tiny_of_any_family(family)).save_pretrained(BASE, max_shard_size=50_000)
    save_adapter(hf.use_backend(model), target_modules=["q_proj"])
    merge(out=Path("floats"))
    hf.load_model("floats", format).save_pretrained(expected := Path("expected"))
    merged = merge("--quantize", format)
    assert as_bytes(merged) == as_bytes(stored(expected))
    settings = [json.loads((each / "config.json").read_text()) for each in (OUT, expected)]
    assert settings[0]["quantization_config"] == settings[1]["quantization_config"]
    found, floats = hf.load_model(OUT), type(model).from_pretrained("floats")
    assert quantized_in(found)
    assert_all_near(found.state_dict(), rounded(floats, format).state_dict(), 0)


@pytest.mark.parametrize(
    ("name", "format"),
    [
        ("nvfp4", "nvfp4"),
        ("fp8_block", "fp8_block"),
        ("gpt_oss", "mxfp4"),
        ("deepseek_v4", "mxfp4"),
    ],
)
def test_quantised_experts_that_the_adapter_leaves_alone_keep_their_codes(name, format):
    model = hf.load_model(RELEASE / name).dequantize()
    model = save_adapter(model, RELEASE / name, target_parameters=["experts.down_proj"])
    merged, original = merge("--quantize", format), stored(RELEASE / name)
    assert merged.keys() == original.keys()
    changed = {k for k in merged if not merged[k].float().equal(original[k].float())}
    assert changed and all("down_proj" in key or ".w2." in key for key in changed)
    expected = rounded(model.merge_and_unload(), format).state_dict()
    found = hf.load_model(OUT).state_dict()
    assert all(found[key].equal(expected[key]) for key in found if "experts.down_proj" in key)


def test_what_cannot_be_quantised(refusal):
    prepared("gpt_oss")
    assert "no published layout" in refusal("--quantize", "int4")
    (model := tiny("llama")).save_pretrained(BASE)
    save_adapter(model, target_modules=["q_proj"])
    assert "experts interface" in refusal("--quantize", "int4")


def test_the_notes_and_the_last_line(capsys):
    tiny_of_any_family("granitemoe").save_pretrained(BASE)
    save_adapter(hf.load_model(BASE, "int4"))
    capsys.readouterr()
    merge("--quantize", "int4")
    out, err = capsys.readouterr()
    assert out == "Wrote the merged model to out (0.00 GiB), with its experts in int4\n"
    assert all(note in err for note in ("rounded to int4", "has a tokenizer", "only moe_ref"))


def save_tokenizer(folder, words="abc", template="{{ messages }}"):
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "a"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)


def small_files(folder):
    return {name: data for name, data in contents(folder).items() if data and "safet" not in name}


def test_small_files_and_unloaded_tensors_are_copied_and_stale_weights_are_not():
    prepared()
    extra = {"mtp.fc.weight": torch.ones(3, dtype=torch.float16), "mtp.step": torch.tensor(7)}
    edit_tensors(BASE / "model.safetensors", extra | {"mtp.k_scale": torch.ones(0)})
    save_tokenizer(BASE, template={"default": "a", "tool_use": "b"})
    edit(BASE / "tokenizer.json")  # the same tokenizer in other bytes
    for name in ("preprocessor_config.json", "LICENSE", "merges.txt"):
        (BASE / name).write_text("{}")
    expected = small_files(BASE)
    (BASE / "original").mkdir()
    for name in ("pytorch_model.bin", "pytorch_model.bin.index.json", "consolidated.safetensors"):
        (BASE / name).write_text("stale")
        (BASE / "original" / name).write_text("stale")
    transformers.AutoTokenizer.from_pretrained(BASE).save_pretrained(ADAPTER)
    merged = merge()
    assert small_files(OUT) == expected and "additional_chat_templates/tool_use.jinja" in expected
    assert [path.name for path in OUT.glob("*.safetensors*")] == ["model.safetensors"]
    assert all(merged[key].equal(extra[key]) for key in extra) and "mtp.k_scale" in merged


@pytest.mark.parametrize("change", ["template", "vocabulary", "no tokenizer in the base"])
def test_the_adapters_tokenizer_wins(change):
    prepared()
    if change != "no tokenizer in the base":
        save_tokenizer(BASE, template={"default": "a", "tool_use": "b"})
        (BASE / "merges.txt").write_text("kept for converters")
    save_tokenizer(ADAPTER, words := "abcd" if change == "vocabulary" else "abc", template="new")
    merge()
    tokenizer = transformers.AutoTokenizer.from_pretrained(OUT)
    assert tokenizer.chat_template == "new" and tokenizer.vocab_size == len(words)
    assert (OUT / "merges.txt").exists() == (change == "template")


def test_an_adapter_in_its_base_models_folder():
    model = prepared()
    save_tokenizer(BASE)
    shutil.copytree(BASE, ADAPTER, dirs_exist_ok=True)
    merge()
    assert contents(OUT).keys() == contents(BASE).keys()
    assert_all_near(hf.load_model(OUT).state_dict(), model.merge_and_unload().state_dict())


def test_hub_names_with_the_recorded_revision(monkeypatch, refusal):
    prepared()
    save_tokenizer(BASE)
    (BASE / "pytorch_model.bin").write_text("stale")
    expected = merge(out=Path("local"))
    edit(ADAPTER / "adapter_config.json", base_model_name_or_path="org/base", revision="v1")
    broken = []

    def download(name, revision=None, allow_patterns=(), ignore_patterns=()):
        assert revision in ({"org/base": "v1"}.get(name), "0123abcd")
        if broken and ignore_patterns:
            raise ConnectionError("the network is down")
        (snapshot := Path("cache", name, "0123abcd")).mkdir(parents=True, exist_ok=True)
        for path in Path(name.removeprefix("org/")).iterdir():
            matches = [
                any(fnmatch(path.name, p) for p in ps) for ps in (allow_patterns, ignore_patterns)
            ]
            if matches == [True, False] and not (snapshot / path.name).exists():
                (snapshot / path.name).symlink_to(path.resolve())
        return snapshot

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *a, **k: "a known 404")
    assert_all_near(merge(adapter="org/adapter"), expected, 0)
    assert contents(OUT) == contents(Path("local"))
    assert not any(path.is_symlink() for path in OUT.iterdir())
    assert not list(Path("cache").rglob("*.bin"))
    shutil.rmtree(OUT)
    broken.append(True)
    assert "small files of org/base failed" in refusal(adapter="org/adapter")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"peft_type": "PROMPT_TUNING"}, "Prompt tuning changes no weights"),
        ({"init_lora_weights": "pissa_niter_4"}, "path_initial_model_for_weight_conversion"),
        ({"init_lora_weights": "loftq"}, "init_lora_weights='loftq'"),
        ({"alora_invocation_tokens": [1]}, "sets alora_invocation_tokens"),
        ({"r": 3}, "size mismatch"),
        ({"modules_to_save": ["lm_head"]}, "lm_head.weight"),
        ({"target_modules": ["q_proj"]}, "are missing, such as"),
    ],
)
def test_settings_that_are_refused(settings, message, refusal):
    prepared()
    edit(ADAPTER / "adapter_config.json", **settings)
    assert message in refusal()


def test_tensors_that_are_refused(refusal):
    prepared(target_modules=["q_proj"])
    assert "is a model and not an adapter" in refusal(adapter=BASE)
    adapter, base = WEIGHTS, BASE / "model.safetensors"
    factor = min(key for key in load_file(adapter) if "q_proj.lora_A" in key)
    query, expert = (
        "model.layers.0.self_attn.q_proj.weight",
        "model.layers.0.mlp.experts.{}.up_proj.weight",
    )
    for path, changes, message in [
        (adapter, {factor: torch.full((2, 32), torch.nan)}, f"{factor} of the adapter"),
        (
            adapter,
            {"base_model.model.stray": torch.ones(1)},
            "unused, such as base_model.model.stray",
        ),
        (adapter, {f"base_model.model.{BIAS}": torch.ones(8)}, "unused"),
        (base, {query: None}, f"changes {query}, which is not in"),
        (base, {query: torch.ones(3, 3)}, f"{query} has the shape [3, 3]"),
        (base, {query: torch.full((32, 32), torch.inf)}, "NaN or infinity after the merge"),
        (base, {expert.format(3): None}, f"{expert.format(3)} is missing"),
        (base, {expert.format(8): torch.ones(12, 32)}, f"{expert.format(8)} is unused"),
    ]:
        before = path.read_bytes()
        edit_tensors(path, changes)
        assert message in refusal()
        path.write_bytes(before)


def test_a_bias_that_the_base_lacks_is_refused(refusal):
    prepared(target_modules=["q_proj"], target_parameters=[], lora_bias=True)
    assert "q_proj.bias, which the base model does not have" in refusal()


def test_a_layout_that_transformers_cannot_write_is_refused(refusal):
    prepared("granitemoe")
    stack = "model.layers.0.block_sparse_moe.output_linear.weight"
    matrices = enumerate(stored(BASE)[stack])
    experts = {
        f"model.layers.0.block_sparse_moe.experts.{n}.down_proj.weight": m.clone()
        for n, m in matrices
    }
    edit_tensors(BASE / "model.safetensors", experts | {stack: None})
    assert "cannot convert" in refusal()


@pytest.mark.parametrize("option", ["target_modules", "modules_to_save"])
def test_a_tied_head_is_merged_only_if_it_stays_tied(option, refusal):
    tied = {"tie_word_embeddings": True}
    prepared(changes=tied, **{option: ["lm_head"]})
    assert "the base model ties them" in refusal()
    model = prepared(changes=tied, modules_to_save=["embed_tokens"], ensure_weight_tying=True)
    merge()
    assert outline(OUT) == outline(BASE)
    assert_near(AUTO.from_pretrained(OUT)(tokens(2, 9)).logits, model(tokens(2, 9)).logits, 1e-4)


def test_the_folder_must_be_new_or_empty(refusal):
    prepared()
    OUT.write_text("a file")
    assert "is not a folder" in refusal()
    OUT.unlink()
    with folders.staged(OUT):
        assert "another process is writing" in refusal()
        (OUT / "notes.txt").write_text("mine")
        (next(OUT.glob(".*")) / "new/config.json").write_text("{}")
    (OUT / "config.json").unlink()
    assert "must be new or empty" in refusal()
    (OUT / "notes.txt").unlink()
    with pytest.raises(FileExistsError), folders.staged_into_empty(OUT) as staging:
        (staging / "config.json").write_text("{}")
        (OUT / "config.json").write_text('{"saved": "meanwhile"}')
    assert contents(OUT) == {"config.json": b'{"saved": "meanwhile"}'}


def test_a_full_disk_leaves_nothing(refusal):
    resource = pytest.importorskip("resource")
    prepared()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        error = refusal()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "too large" in error and "make room" in error


def test_a_tensor_that_never_comes_is_not_left_as_zeros():
    with pytest.raises(RuntimeError, match="a was not written"):
        write_planned(Path(), {"model.safetensors": {"a": torch.ones(1)}}, [])


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_after_a_kill_at_any_rename_there_is_no_model_and_the_command_works_again():
    prepared()
    save_tokenizer(BASE, template={"default": "a", "tool_use": "b"})
    merge(out=(whole := Path("whole")))
    files = [name for name, data in contents(whole).items() if data]
    for renames in range(len(files) + 1):  # the first rename is that of the list of files
        if (child := os.fork()) == 0:
            try:
                torch.set_num_threads(1)
                replace, left = os.replace, iter(range(renames, -1, -1))
                os.replace = lambda *a: replace(*a) if next(left) else signal.raise_signal(9)  # noqa: B023
                merge()
            finally:
                os._exit(0)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
        assert not (OUT / "config.json").exists()
        merge()
        assert contents(OUT) == contents(whole)
        shutil.rmtree(OUT)


PEAKS = """
import re, sys
from moe_ref.cli import main
for number, command in enumerate(sys.argv[1:]):
    assert main(["merge", *command.split(), "--out", f"out{number}"]) == 0
    print("peak", re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_peak_memory_does_not_grow_with_the_model():
    """The large model has 384 MiB of experts, in shards of 24 MiB or in one file."""
    for name, layers, shard in (
        ("small", 1, "24MB"),
        ("sharded", 16, "24MB"),
        ("single", 16, "1GB"),
    ):
        sizes = {"hidden_size": 512, "moe_intermediate_size": 512, "num_hidden_layers": layers}
        config = tiny("qwen3_moe").config.to_dict() | sizes | {"head_dim": 8, "layer_types": None}
        with torch.device("meta"):
            model = AUTO.from_config(transformers.Qwen3MoeConfig.from_dict(config))
        for weight in model.to_empty(device="cpu").parameters():
            weight.data.fill_(0.5)
        model.save_pretrained(f"{name}_base", max_shard_size=shard)
        save_adapter(model, f"{name}_base")
        ADAPTER.rename(name)
    quantize = " --quantize fp8_row"
    commands = ["small", "small" + quantize, "sharded", "single", "sharded" + quantize]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    run = subprocess.run(
        [sys.executable, "-c", PEAKS, *commands], capture_output=True, text=True, env=environment
    )
    peaks = [int(line[5:]) / 1024 for line in run.stdout.splitlines() if line.startswith("peak")]
    assert len(peaks) == len(commands), run.stderr
    print(peaks)
    assert peaks[-1] - peaks[1] < 80
    for folder in list(Path().iterdir()):  # pytest keeps the folders of its last runs
        shutil.rmtree(folder)
