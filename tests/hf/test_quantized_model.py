"""A quantised model under PyTorch's and transformers' methods, and under its real neighbours."""

import copy
import inspect
import io

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

from moe_ref import hf
from moe_ref.hf.checkpoint.quantizer import ExpertsQuantizer
from moe_ref.parallel import run_ranks, shard_experts
from moe_ref.weights import quantize
from moe_ref.weights.parameter import PackedWeight, frozen, is_quantized
from tests.tiny_models import (
    assert_all_near,
    assert_near,
    every_family,
    gradients,
    has_experts_interface,
    lora,
    tiny,
    tiny_of_any_family,
    tokens,
    transformers,
)

IDS = tokens(2, 6)


def quantized(model):
    """What `load_model` makes of it, without the time that the files take."""
    if not has_experts_interface(model):
        pytest.skip("its experts cannot be quantised")
    made = {}  # Diffusion Gemma ties its experts.
    for experts in [each for each in model.modules() if "has_gate" in vars(each)]:
        for name in ("gate_up_proj" if experts.has_gate else "up_proj", "down_proj"):
            weight, turned = getattr(experts, name), experts.is_transposed
            if weight not in made:
                values = quantize(weight.mT if turned else weight, "nvfp4")
                made[weight] = frozen(values, torch.float32, turned)
            setattr(experts, name, made[weight])
    model.hf_quantizer = ExpertsQuantizer()
    return hf.use_backend(model)


def codes(model):
    parameters = model.named_parameters(remove_duplicate=False)
    return {name: p.codes.clone() for name, p in parameters if isinstance(p, PackedWeight)}


@pytest.fixture
def loaded(tmp_path):
    tiny("mixtral", intermediate_size=32).save_pretrained(tmp_path / "source")
    return hf.load_model(tmp_path / "source", "nvfp4")


def reload(model):
    torch.save(model.state_dict(), file := io.BytesIO())
    model.to_empty(device="cpu").load_state_dict(torch.load(io.BytesIO(file.getvalue())))


# Each public method is called: with these arguments, or else with none if it needs none.
CALLS = {
    "to": lambda model: model.to(torch.bfloat16),
    "type": lambda model: model.type(torch.float32),
    "apply": lambda model: model.apply(repr),
    "to_empty": reload,
    "load_state_dict": lambda model: model.load_state_dict(model.state_dict(), assign=True),
}
# These would move the model to an accelerator, or are meant to change or read the experts.
ELSEWHERE = {"cuda", "xpu", "ipu", "mtia", "compile", "dequantize", "requires_grad_", "forward"}
ELSEWHERE |= {"generate", "kernelize"}
# These need an argument. They deal with hooks, names, settings, adapters or files.
NOT_CALLED = ("register_", "get_", "set_", "add_", "from_", "create_", "warn_", "delete_")
NOT_CALLED += ("load_adapter", "enable_peft", "save_pretrained", "push_to_hub", "smart_apply")
NOT_CALLED += ("retrieve_", "invert_", "floating_point_ops", "estimate_", "mark_tied")
NOT_CALLED += ("barrier_", "should_save_", "resize_position_embeddings")
NOT_CALLED += ("gather_sharded_state_dict_for_save", "save_distributed_checkpoint")


def public_methods():
    """The name of each method, and whether it needs an argument."""
    for name, method in inspect.getmembers(transformers.PreTrainedModel, inspect.isfunction):
        if not name.startswith("_") and name not in ELSEWHERE:
            rest = list(inspect.signature(method).parameters.values())[1:]
            yield name, any(p.default is p.empty and "VAR" not in p.kind.name for p in rest)


METHODS = dict(public_methods())


def test_a_new_method_is_noticed():
    unknown = [name for name, needs in METHODS.items() if needs and name not in CALLS]
    assert [name for name in unknown if not name.startswith(NOT_CALLED)] == []


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("family", every_family())
def test_no_method_expands_or_changes_the_experts(family, monkeypatch):
    model = quantized(tiny_of_any_family(family))
    before, failures = codes(model), {}
    held = [part for p in model.parameters() for part in (p.parts() if is_quantized(p) else [p])]
    assert round(model.get_memory_footprint(False)) == sum(part.nbytes for part in held)
    with monkeypatch.context() as patch:
        patch.setattr(PackedWeight, "dequantize", lambda _: pytest.fail("it was expanded"))
        for name in (name for name, needs in METHODS.items() if name in CALLS or not needs):
            try:
                CALLS[name](model) if name in CALLS else getattr(model, name)()
            except Exception as error:
                failures[name] = error
            assert codes(model).keys() == before.keys(), name
    assert all(found.equal(before[name]) for name, found in codes(model).items())
    assert not failures.keys() & {*CALLS, "share_memory", "half", "cpu", "state_dict"}, failures
    for name, error in failures.items():  # Anything else fails without quantisation too.
        if "quantised experts are frozen" not in str(error):
            with pytest.raises(type(error)):
                getattr(tiny_of_any_family(family), name)()
    with pytest.raises(RuntimeError, match="quantised experts are frozen"):
        model.requires_grad_()
    values = {name: model.get_parameter(name).clone() + 0 for name in before}
    assert not codes(model.dequantize())
    assert all(model.get_parameter(name).equal(values[name]) for name in before)


def test_shared_memory_holds_the_codes(loaded):
    expected = loaded(IDS).logits.detach()
    weight = loaded.share_memory().model.layers[0].mlp.experts.down_proj
    assert weight.is_shared() and weight.codes.is_shared() and loaded(IDS).logits.equal(expected)


def test_a_converted_model_stays_quantised(loaded):
    expected = loaded(IDS).logits
    assert_near(hf.convert(loaded)(IDS).logits, expected)
    assert len([weight for weight in loaded.parameters() if is_quantized(weight)]) == 4


def test_a_dequantised_model_takes_a_merge_and_loads_in_stock(loaded, tmp_path):
    model = lora(loaded, target_modules=["q_proj"])
    expected = model(IDS).logits
    with pytest.raises(TypeError, match="dtype must be one of"):
        model.dequantize(torch.int8)
    model.dequantize()
    assert all("lora_" in name for name, p in model.named_parameters() if p.requires_grad)
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert_near(type(loaded).from_pretrained(tmp_path / "merged")(IDS).logits, expected)


def test_accelerate_offloads_to_the_host_and_is_refused_the_disk(loaded, tmp_path):
    accelerate, expected = pytest.importorskip("accelerate"), loaded(IDS).logits
    with pytest.raises(RuntimeError, match="accelerate's disk offload"):
        accelerate.disk_offload(loaded, tmp_path / "offload")
    accelerate.cpu_offload(loaded, torch.device("cpu"))
    assert all(part.is_meta for part in codes(loaded).values()) and len(codes(loaded)) == 4
    assert loaded(IDS).logits.equal(expected)
    with pytest.raises(ValueError, match="neither sharded nor offloaded"):
        loaded.dequantize()


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_generate_compiles_with_a_static_cache(loaded, where):
    graphs, model, options = [], loaded.to(where), {"max_new_tokens": 3, "do_sample": False}
    expected = model.generate(IDS.to(where), **options)
    if where == "cpu":
        config = transformers.CompileConfig(
            backend=lambda graph, _: graphs.append(graph) or graph, mode=None
        )
        config._compile_all_devices = True
        options["compile_config"] = config
    found = model.generate(IDS.to(where), cache_implementation="static", **options)
    assert found.equal(expected) and hasattr(model, "_compiled_call")
    assert graphs or where == "cuda"


def test_dpo_with_a_copy_as_its_reference_starts_with_no_margin(loaded, tmp_path):
    trl, datasets, tokenizers = map(pytest.importorskip, ("trl", "datasets", "tokenizers"))
    words = tokenizers.models.WordLevel({word: n for n, word in enumerate("pabce")}, "p")
    inner = tokenizers.Tokenizer(words)
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="p", eos_token="e"
    )
    pairs = datasets.Dataset.from_list([{"prompt": "a b", "chosen": " c ", "rejected": " a b "}])
    args = trl.DPOConfig(tmp_path, max_steps=1, logging_steps=1, use_cpu=True, bf16=False)
    args.save_strategy = "no"
    trainer = trl.DPOTrainer(
        loaded, copy.deepcopy(loaded), args, train_dataset=pairs, processing_class=tokenizer
    )
    trainer.train()
    assert abs(trainer.state.log_history[0]["rewards/margins"]) < 1e-6
    assert len(codes(trainer.ref_model)) == len(codes(loaded)) == 4


def test_sharding_and_ddp_keep_the_experts_quantised_and_match_one_process(loaded, tmp_path):
    loaded.save_pretrained(tmp_path / "quantised")
    model, source = lora(loaded), tmp_path / "source"
    model(IDS, labels=IDS).loss.backward()

    def train(rank, ranks):
        from torch.distributed.fsdp import fully_shard

        mesh = init_device_mesh("cpu", (ranks,))
        sharded, replica = (lora(hf.load_model(source, "nvfp4")) for _ in range(2))
        for module in (*sharded.get_base_model().model.layers, sharded):
            fully_shard(module, mesh=mesh)
        for each in (sharded, sharded, nn.parallel.DistributedDataParallel(replica)):
            each.zero_grad()
            each(IDS, labels=IDS).loss.backward()
        shards = [p.to_local() for p in sharded.parameters() if is_quantized(p)]
        assert [len(shard.codes) for shard in shards] == [4] * 4 and len(codes(replica)) == 4

        layer = hf.load_layer(tmp_path / "quantised", "model.layers.0.block_sparse_moe")
        whole = layer(x := torch.ones(3, 32).cumsum(1).sin()).output
        shard_experts(layer, mesh)
        assert is_quantized(layer.experts.down_proj)
        assert_near(layer(x).output, whole)

        sent = frozen(quantize(torch.full((3, 2, 16), 1.0 + rank), "nvfp4"), torch.float32)
        torch.distributed.broadcast(sent, src=1)
        assert_near(sent.dequantize(), torch.full((3, 2, 16), 2.0))
        with pytest.raises(RuntimeError, match="quantised experts are frozen"):
            torch.distributed.all_reduce(sent)
        uneven = hf.use_backend(quantized(tiny("mixtral", num_local_experts=3)))
        with pytest.raises(ValueError, match="ranks that divides the 3 quantised experts"):
            fully_shard(uneven, mesh=mesh)(IDS)
        return {n: g.full_tensor() for n, g in gradients(sharded).items()}, gradients(replica)

    expected = gradients(model)
    for found in run_ranks(train, 2, timeout=60)[1]:
        assert_all_near(found, expected)
