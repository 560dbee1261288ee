"""Loading and saving, for every MoE family that the installed transformers has."""

import json
import warnings

import pytest
import torch
from safetensors.torch import load_file

from moe_ref import hf
from moe_ref.weights.formats import FORMATS
from tests.hf.checkpoint.test_saving import contents, fails_on_a_full_disk
from tests.hf.checkpoint.test_whole_model import quantized_in, rounded
from tests.tiny_models import (
    assert_all_near,
    every_family,
    has_experts_interface,
    tiny_of_any_family,
    transformers,
)

# Stock transformers must load these, so that the property cannot hold by its refusing everything.
STOCK_LOADS = {"mixtral", "qwen3_moe", "deepseek_v3", "qwen3_5_moe", "glm4_moe"}


def load_in_stock(kind, folder):
    """The weights that stock transformers reads, or ``None`` if it raises."""
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    configs = {"fp8": transformers.FineGrainedFP8Config, "mxfp4": transformers.Mxfp4Config}
    config = configs.get(settings.get("quant_method"))
    options = {"quantization_config": config(dequantize=True)} if config else {}  # needs no kernels
    try:
        return kind.from_pretrained(folder, **options).state_dict()
    except (RuntimeError, ValueError):
        return None


def assert_same_weights(found, expected):
    """Stock transformers may dequantise through bf16."""
    found = {key: tensor.to(expected[key].dtype) for key, tensor in found.items()}
    assert_all_near(found, expected, 2**-8)


def dequantize_last_layer(model):
    """As in the checkpoints that keep some layers' experts in bf16."""
    layers = {name.rpartition(".")[0]: None for name in quantized_in(model)}
    if len(layers) > 1:
        experts = model.get_submodule(list(layers)[-1])
        for name, weight in quantized_in(experts).items():
            setattr(experts, name, torch.nn.Parameter(weight.dequantize()))


def save_and_compare(model, expected, folder):
    """Return whether stock transformers loads what the model saves. We always do."""
    config = model.config.to_dict()
    model.save_pretrained(folder)
    assert model.config.to_dict() == config
    again = hf.load_model(folder)
    assert quantized_in(again).keys() == quantized_in(model).keys()
    assert_all_near(again.state_dict(), expected, 0)
    if (found := load_in_stock(type(model), folder)) is not None:
        assert_same_weights(found, expected)
    return found is not None


def assert_a_full_disk_changes_nothing(model, folder):
    before = contents(folder)
    assert fails_on_a_full_disk(lambda: model.save_pretrained(folder), 50_000)
    assert contents(folder) == before


@pytest.mark.parametrize("family", every_family())
def test_every_tensor_is_kept_and_stock_reads_it_correctly_or_raises(family, tmp_path):
    (original := tiny_of_any_family(family)).save_pretrained(source := tmp_path / "source")
    if not has_experts_interface(original):
        with pytest.raises(ValueError, match="experts interface"):
            hf.load_model(source)
        return

    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The model has no place")
        model = hf.load_model(source)
    assert type(model) is type(original)
    config, tensors = model.config.to_dict(), load_file(source / "model.safetensors")
    model.save_pretrained(saved := tmp_path / "saved")
    assert model.config.to_dict() == config
    assert_a_full_disk_changes_nothing(model, source)
    assert_all_near(model.state_dict(), original.state_dict(), 0)
    assert_all_near(load_file(saved / "model.safetensors"), tensors, 0)

    # These three stand for the three kinds of layout. The next test has the other two formats.
    for format in ("fp8_block", "int4", "nvfp4"):
        model = hf.load_model(saved, format)
        assert all(len(quantized_in(m)) == 2 for m in model.modules() if hasattr(m, "has_gate"))
        assert model.num_parameters() == original.num_parameters()  # tied weights stay tied
        if any(weight.transposed for weight in quantized_in(model).values()):
            with pytest.raises(ValueError, match="no published layout"):
                model.save_pretrained(tmp_path / format)
            assert not (tmp_path / format).exists()
            continue
        if format == "fp8_block":
            dequantize_last_layer(model)
            assert_a_full_disk_changes_nothing(model, saved)
        expected = rounded(tiny_of_any_family(family), format).state_dict()
        stock_loads = save_and_compare(model, expected, tmp_path / format)
        assert stock_loads or format == "nvfp4" or family not in STOCK_LOADS


@pytest.mark.parametrize("partly", [False, True], ids=["all layers", "all but the last"])
@pytest.mark.parametrize(
    ("family", "format"),
    [
        *[(family, format) for family in ("mixtral", "granitemoe") for format in FORMATS],
        ("gpt_oss", "mxfp4"),
    ],
)
def test_every_format(family, format, partly, tmp_path):
    (original := tiny_of_any_family(family)).save_pretrained(tmp_path / "source")
    model = hf.load_model(tmp_path / "source", format)
    if partly:
        dequantize_last_layer(model)
    stock_loads = save_and_compare(
        model, rounded(original, format).state_dict(), tmp_path / "saved"
    )
    partly_in_4_bits = partly and family == "mixtral" and "fp8" not in format
    assert stock_loads != (family == "granitemoe" or format == "nvfp4" or partly_in_4_bits)


def test_stocks_fp8_modules_replace_exactly_those_that_are_stored_in_fp8(tmp_path, monkeypatch):
    """On a GPU, transformers keeps FP8, and casts every module that the config does not exempt."""
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    tiny_of_any_family("mixtral").save_pretrained(tmp_path)
    dequantize_last_layer(model := hf.load_model(tmp_path, "fp8_block"))
    model.save_pretrained(tmp_path)
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *a, **k: None)
    found, report = type(model).from_pretrained(tmp_path, output_loading_info=True)
    in_fp8 = {name for name, weight in found.named_parameters() if weight.element_size() == 1}
    assert in_fp8 == quantized_in(model).keys() and not any(report.values())


@pytest.mark.parametrize("format", ["fp8_row", "int4", "mxfp4"])
def test_compressed_tensors_reads_each_module_as_the_config_describes_it(format, tmp_path):
    """It matches the names in the file, as inference servers do."""
    library = pytest.importorskip("compressed_tensors")
    from compressed_tensors.utils.match import is_match

    (original := tiny_of_any_family("mixtral")).save_pretrained(tmp_path / "source")
    rounded(original, format).save_pretrained(tmp_path / "meant")
    model = hf.load_model(tmp_path / "source", format)
    if format == "fp8_row":
        dequantize_last_layer(model)
    model.save_pretrained(tmp_path / "saved")
    settings = json.loads((tmp_path / "saved/config.json").read_text())["quantization_config"]
    config = library.QuantizationConfig.model_validate(settings)
    (scheme,) = config.config_groups.values()
    compressor = library.BaseCompressor.get_value_from_registry(config.format)
    stored, meant = (
        load_file(tmp_path / name / "model.safetensors") for name in ("saved", "meant")
    )
    found = {}
    for key, weight in meant.items():
        module = key.removesuffix(".weight")
        parts = {k.rpartition(".")[2]: v for k, v in stored.items() if k.startswith(f"{module}.")}
        linear = torch.nn.Linear(1, 1)
        if weight.ndim == 2 and is_match(module, linear, scheme.targets, config.ignore):
            assert "weight_scale" in parts
            parts = compressor.decompress(parts, scheme)
        found[key] = parts["weight"]
    assert_same_weights(found, meant)
