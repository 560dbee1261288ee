"""Balancer and BalanceCallback, against the formulas applied to unpadded samples one by one."""

import copy
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence

from moe_ref import BalanceConfig, hf
from moe_ref._models.transformers_block import router_outputs
from tests.tiny_models import (
    FAMILIES,
    assert_all_near,
    assert_near,
    blocks,
    footprint,
    gradients,
    lora,
    tiny,
    tokens,
    transformers,
)

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore:`gradient_checkpointing")
CONFIG = BalanceConfig(aux_loss=0.3, seq_aux_loss=0.2, z_loss=0.05, bias_rate=0.01)
SAMPLES = [tokens(n, seed=n) for n in (9, 3, 6, 8, 4, 7, 5, 10)]
SCORES = {
    "deepseek_v3": torch.sigmoid,
    "glm4_moe": torch.sigmoid,
    "minimax_m2": torch.sigmoid,
    "deepseek_v4": lambda logits: F.softplus(logits).sqrt(),
}


def padded(samples):
    ids = pad_sequence(list(samples), batch_first=True)
    return {
        "input_ids": ids,
        "attention_mask": (ids != 0).long(),
        "labels": ids.where(ids != 0, -100),
    }


def packed(samples):
    ids, positions = (
        torch.cat(samples)[None],
        torch.cat([torch.arange(len(s)) for s in samples])[None],
    )
    return {"input_ids": ids, "position_ids": positions, "labels": ids.where(positions > 0, -100)}


def by_the_formulas(model, samples):
    """The summed next-token loss, the balance losses and the loads of one microbatch."""
    score = SCORES.get(model.config.model_type, torch.exp)
    seen, hooks = {name: ([], []) for name in blocks(model)}, []
    for name, block in blocks(model).items():
        router, (logits, ids) = block.gate if hasattr(block, "gate") else block.router, seen[name]
        note = lambda _, args, out, to=logits: to.append(router_outputs(out)[0])  # noqa: E731
        hooks.append(getattr(router, "proj", router).register_forward_hook(note))
        hooks.append(block.experts.register_forward_pre_hook(lambda _, a, to=ids: to.append(a[1])))
    outputs = [model(sample[None], use_cache=False).logits[0] for sample in samples]
    for hook in hooks:
        hook.remove()
    pairs = zip(outputs, samples, strict=True)
    next_token = sum(F.cross_entropy(out[:-1], ids[1:], reduction="sum") for out, ids in pairs)

    def imbalance(logits, ids):
        scores, load = score(logits.double()), ids.flatten().bincount(minlength=8)
        return 8 * (load / load.sum() * (scores / scores.sum(1, keepdim=True)).mean(0)).sum()

    loss, loads = 0, {}
    for name, (logits, ids) in seen.items():
        loads[name] = torch.cat(ids).flatten().bincount(minlength=8)
        if not getattr(model.get_submodule(name), "is_hash", False):
            loss += CONFIG.aux_loss * imbalance(torch.cat(logits), torch.cat(ids))
            loss += CONFIG.seq_aux_loss * sum(map(imbalance, logits, ids)) / len(samples)
            loss += CONFIG.z_loss * torch.cat(logits).double().logsumexp(1).square().mean()
    return next_token, loss, loads


def biases(model):
    return {k: v for k, v in model.state_dict().items() if k.endswith("e_score_correction_bias")}


def config_for(model):
    """A model without selection biases would refuse CONFIG's bias rate."""
    return CONFIG if biases(model) else replace(CONFIG, bias_rate=0)


def step_biases(model, loads):
    for key, bias in biases(model).items():
        (load,) = (load for name, load in loads.items() if key.startswith(name))
        bias += CONFIG.bias_rate * (load.double().mean() - load).sign()


@pytest.mark.parametrize(
    ("family", "collate"),
    [(f, padded) for f in (*SCORES, "gpt_oss", "gemma4_text")] + [("glm4_moe", packed)],
)
def test_losses_gradients_load_and_biases(family, collate):
    stock, model = tiny(family), hf.use_backend(tiny(family)).train()
    model.gradient_checkpointing_enable()
    _, expected, loads = by_the_formulas(stock, SAMPLES[:3])
    with hf.Balancer(model, config_for(model)) as balancer:
        with torch.no_grad():  # evaluation counts for nothing
            model(**padded(SAMPLES[3:]))
        model(**collate(SAMPLES[:3]), use_cache=False)
        loss = balancer.loss()
        (loss + expected).backward()
        torch.testing.assert_close(balancer.step(), loads)
    assert_near(loss, expected)
    theirs = gradients(stock)
    assert_all_near({k: v for k, v in gradients(model).items() if k in theirs}, theirs, 2e-4)
    step_biases(stock, loads)
    torch.testing.assert_close(biases(model), biases(stock))


def test_a_converted_model_counts_no_padding():
    stock, model = tiny("deepseek_v3"), hf.convert(tiny("deepseek_v3"))
    _, expected, loads = by_the_formulas(stock, SAMPLES[:3])
    with hf.Balancer(model, CONFIG) as balancer:
        model(**padded(SAMPLES[:3]))
        assert_near(balancer.loss(), expected)
        assert [int(load.sum()) for load in balancer.step().values()] == [18 * 3] * 2
    step_biases(stock, loads)
    torch.testing.assert_close(biases(model), biases(stock))


@pytest.mark.parametrize("adapted", [False, True])
def test_an_explicit_aux_loss_replaces_the_models_own(adapted):
    def gradients_with(aux_loss, has_own):
        model = tiny("mixtral", output_router_logits=has_own, router_aux_loss_coef=5.0)
        model = lora(model, task_type="CAUSAL_LM") if adapted else model
        with hf.Balancer(model, BalanceConfig(aux_loss=aux_loss)) as balancer:
            output = model(**padded(SAMPLES))
            assert not has_own or output.router_logits[-1].requires_grad  # for the user's own use
            (output.loss + balancer.loss()).backward()
        return gradients(model)

    assert_all_near(gradients_with(1.0, has_own=True), gradients_with(1.0, has_own=False))
    for changed in (gradients_with(1.0, has_own=False), gradients_with(0.0, has_own=True)):
        with pytest.raises(AssertionError):  # so each of the two losses does count by itself
            assert_all_near(changed, gradients_with(0.0, has_own=False), 1e-2)


def test_a_compiled_block():
    stock, model = (tiny("glm4_moe", num_hidden_layers=1) for _ in range(2))
    _, expected, loads = by_the_formulas(stock, SAMPLES[:3])
    model.set_experts_implementation("batched_mm")
    model.model.layers[0].mlp.compile(backend="eager")
    with hf.Balancer(model, CONFIG) as balancer:
        for _ in range(2):
            model(**padded(SAMPLES[:3]), use_cache=False)
            assert_near(balancer.loss(), expected)
        torch.testing.assert_close(balancer.step(), {k: 2 * load for k, load in loads.items()})


class LinearRouterBlock(torch.nn.Module):
    """A block whose router is a bare linear layer, so that the block applies the score."""

    def __init__(self, score):
        super().__init__()
        self.gate, self.score = torch.nn.Linear(32, 8), score
        self.experts = tiny("mixtral").model.layers[0].mlp.experts

    def forward(self, x):
        shared = x.sigmoid()  # as a shared expert's gate might be, and no score of the router
        weights, ids = self.score(self.gate(x)).topk(2)
        return shared + self.experts(x, ids, weights)


@pytest.mark.parametrize(
    "score", [torch.sigmoid, lambda z: z.softmax(-1), lambda z: F.softplus(z).sqrt()]
)
def test_a_score_that_the_block_applies_is_found(score):
    block, x = LinearRouterBlock(score), torch.randn(20, 32)
    scores = score(block.gate(x))
    share = scores.topk(2).indices.flatten().bincount(minlength=8) / 40
    expected = 8 * (share * (scores / scores.sum(1, keepdim=True)).mean(0)).sum()
    with hf.Balancer(block, BalanceConfig(aux_loss=1.0)) as balancer:
        block(x)
        assert_near(balancer.loss(), expected)


@pytest.mark.parametrize("score", [torch.relu, F.softplus, lambda z: z.sigmoid().softmax(-1)])
def test_an_unknown_score_is_refused_by_the_losses_that_need_it(score):
    block, x = LinearRouterBlock(score), torch.randn(20, 32)
    refusing = hf.Balancer(block, config_for(block))
    with pytest.raises(ValueError, match="exactly one of softmax"), refusing:
        block(x)
    with hf.Balancer(block, BalanceConfig(z_loss=1.0)) as balancer:
        block(x)
        assert_near(balancer.loss(), block.gate(x).logsumexp(1).square().mean())


def test_a_bf16_bias_takes_small_steps():
    model = tiny("glm4_moe").bfloat16()
    bias = model.model.layers[0].mlp.gate.e_score_correction_bias.fill_(1)
    with hf.Balancer(model, BalanceConfig()) as balancer:
        model(**padded(SAMPLES))
        balancer.step()
    assert_near((bias - 1).abs().max(), torch.tensor(1e-3), 1e-3)


def test_misuse():
    model = tiny("mixtral").train()
    before, balancer = footprint(model), hf.Balancer(model, config_for(model))
    with pytest.raises(RuntimeError, match="inside one `with"):
        balancer.loss()
    with pytest.raises(RuntimeError, match=r"add balancer\.loss\(\)"), balancer:
        model(**padded(SAMPLES))
        balancer.step()
    assert [each[1:] for each in footprint(model)] == [each[1:] for each in before]
    model.gradient_checkpointing_enable({"use_reentrant": True})
    with pytest.raises(ValueError, match="use_reentrant=False"), balancer:
        model(**padded(SAMPLES))
    with pytest.raises(TypeError, match="BalanceConfig"):
        hf.BalanceCallback({"aux_loss": 0.01})
    with pytest.raises(AttributeError, match="BalanceCallbac"):
        _ = hf.BalanceCallbac


# Two steps of plain SGD, each on four samples in order.
TWO_STEPS = {"optim": "sgd", "learning_rate": 0.1, "lr_scheduler_type": "constant"}
TWO_STEPS |= {"max_grad_norm": 0, "train_sampling_strategy": "sequential", "logging_steps": 1}
TWO_STEPS |= {"gradient_accumulation_steps": 2, "num_train_epochs": 1, "save_strategy": "no"}
TWO_STEPS |= {"use_cpu": True, "report_to": "none", "disable_tqdm": True}


def trainer(model, folder, callback=None, per_device=2, more=None, **changes):
    options = TWO_STEPS | {"per_device_train_batch_size": per_device}
    options |= {"remove_unused_columns": False}
    return transformers.Trainer(
        model,
        transformers.TrainingArguments(str(folder), **options | changes),
        data_collator=padded,
        train_dataset=SAMPLES,
        eval_dataset=SAMPLES[:2],
        callbacks=[callback or hf.BalanceCallback(config_for(model))],
        **more or {},
    )


def trained_by_hand(model, per_device=2, equal_shares=False):
    optimizer, logs = torch.optim.SGD(model.parameters(), lr=0.1), []
    for step in (SAMPLES[:4], SAMPLES[4:]):
        labels, total = sum(len(sample) - 1 for sample in step), {}
        for part in (step[n : n + per_device] for n in range(0, 4, per_device)):
            next_token, balance, loads = by_the_formulas(model, part)
            share = 0.5 if equal_shares else sum(len(sample) - 1 for sample in part) / labels
            (next_token / labels + share * balance).backward()
            total = {name: total.get(name, 0) + load for name, load in loads.items()}
        optimizer.step()
        optimizer.zero_grad()
        step_biases(model, total)
        logs.append(torch.stack(list(total.values())).float())
    return model.state_dict(), logs


@pytest.mark.finding
def test_trainer_with_accumulation_checkpointing_and_evaluation(tmp_path):
    model = hf.use_backend(tiny("deepseek_v3"))
    run = trainer(model, tmp_path, gradient_checkpointing=True, eval_strategy="steps", eval_steps=1)
    run.train()
    expected, loads = trained_by_hand(tiny("deepseek_v3"))
    assert_all_near(model.state_dict(), expected, 1e-4)
    logs = [log for log in run.state.log_history if "loss" in log]
    for log, load in zip(logs, loads, strict=True):
        assert log["moe/max_over_mean"] == pytest.approx(
            float((load.amax(1) / load.mean(1)).mean())
        )
        assert log["moe/dead_experts"] == (load == 0).sum()
    last = [log["eval_loss"] for log in run.state.log_history if "eval_loss" in log][-1]
    assert last == pytest.approx(model(**padded(SAMPLES[:2])).loss.item(), rel=1e-5)


def test_a_trainer_that_makes_its_own_loss(tmp_path):
    def own_loss(outputs, labels, num_items_in_batch):
        logits = outputs.logits.div_(1.0)[:, :-1].mT  # in place, as a temperature may be applied
        return F.cross_entropy(logits, labels[:, 1:], reduction="sum") / num_items_in_batch

    model = hf.use_backend(tiny("glm4_moe"))
    trainer(model, tmp_path, more={"compute_loss_func": own_loss}).train()
    assert_all_near(
        model.state_dict(), trained_by_hand(tiny("glm4_moe"), equal_shares=True)[0], 1e-4
    )


@pytest.mark.parametrize("ignores", [True, False])
def test_a_trainer_that_ignores_the_models_loss_or_adds_to_it(ignores, tmp_path):
    """TRL's trainers pass labels, and so get a loss, but make their own from another output."""

    def compute_loss(model, inputs, num_items_in_batch):
        out = model(**inputs, num_items_in_batch=num_items_in_batch)
        own = F.cross_entropy(out.logits[:, :-1].mT, inputs["labels"][:, 1:], reduction="sum")
        own = own / num_items_in_batch
        return own if ignores else out.loss + 0 * own

    run = trainer(model := hf.use_backend(tiny("glm4_moe")), tmp_path)
    run.compute_loss = compute_loss
    run.train()
    expected, _ = trained_by_hand(tiny("glm4_moe"), equal_shares=ignores)
    assert_all_near(model.state_dict(), expected, 1e-4)


@pytest.mark.parametrize("adapted", [False, True])
def test_resuming_and_loading_in_stock(adapted, tmp_path):
    def build(checkpoint=None):
        if adapted:
            return lora(hf.use_backend(tiny("glm4_moe")), task_type="CAUSAL_LM")
        return hf.use_backend(load(checkpoint) if checkpoint else tiny("glm4_moe"))

    load, options = transformers.AutoModelForCausalLM.from_pretrained, {"optim": "adamw_torch"}
    options |= {"save_strategy": "steps", "save_steps": 1, "learning_rate": 1e-2}
    whole = trainer(build(), tmp_path, **options)
    whole.train()
    first = str(tmp_path / "checkpoint-1")
    resumed = trainer(build(first), tmp_path / "again", **options)
    resumed.train(resume_from_checkpoint=first)
    assert_all_near(resumed.model.state_dict(), whole.model.state_dict())

    resumed.save_model(final := tmp_path / "final")
    stock = peft.PeftModel.from_pretrained(tiny("glm4_moe"), final) if adapted else load(final)
    stock = stock.merge_and_unload() if adapted else stock
    start = biases(tiny("glm4_moe"))
    assert all(not torch.equal(bias, start[key]) for key, bias in biases(stock).items())
    assert_near(stock(tokens(2, 9)).logits, whole.model(tokens(2, 9)).logits, 1e-4)


@pytest.mark.parametrize("error", [KeyboardInterrupt, torch.OutOfMemoryError])
def test_an_interrupted_run_has_no_effect_outside_training(error, tmp_path):
    def interrupt(*args):
        raise error

    model = hf.use_backend(tiny("glm4_moe"))
    before, loss = footprint(model), model(**padded(SAMPLES)).loss
    with model.model.layers[1].register_forward_hook(interrupt), pytest.raises(error):
        trainer(model, tmp_path).train()
    assert torch.equal(copy.deepcopy(model).eval()(**padded(SAMPLES)).loss, loss)
    assert torch.equal(model.eval()(**padded(SAMPLES)).loss, loss)
    assert [each[1] for each in footprint(model)] == [each[1] for each in before]
    trainer(model, tmp_path).train()
    assert_all_near(model.state_dict(), trained_by_hand(tiny("glm4_moe"))[0], 1e-4)


@pytest.mark.parametrize("prepare", [hf.use_backend, hf.convert])
def test_a_loop_of_ones_own_goes_on_after_a_ctrl_c(prepare):
    def interrupt(*args):
        raise KeyboardInterrupt

    model = prepare(tiny("glm4_moe"))
    with hf.Balancer(model, BalanceConfig()) as balancer:
        attention = model.model.layers[0].self_attn
        with attention.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
            model(**padded(SAMPLES[:2]))
        model(tokens(3, 4))
        assert [load.sum() for load in balancer.step().values()] == [3 * 4 * 3] * 2


def test_a_reporter_that_comes_first_gets_the_load_figures(tmp_path):
    class Reporter(transformers.TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            seen.update(logs)

    seen, run = {}, trainer(tiny("mixtral"), tmp_path, Reporter())
    run.add_callback(hf.BalanceCallback(config_for(run.model)))
    run.train()
    assert seen["moe/max_over_mean"] > 1


def test_a_bias_rate_for_a_model_without_biases_is_refused():
    model = tiny("qwen3_moe")
    hf.Balancer(model, BalanceConfig(bias_rate=1e-3))
    with pytest.raises(ValueError, match=r"bias_rate=0\.01 would do nothing, because this model"):
        hf.Balancer(model, BalanceConfig(bias_rate=0.01))


def test_what_the_callback_refuses(tmp_path):
    run = trainer(tiny("mixtral"), tmp_path)
    callback = hf.BalanceCallback(config_for(run.model))
    given = {"model": run.model, "optimizer": None}
    callback.on_train_begin(run.args, run.state, run.control, **given)
    with pytest.raises(TypeError, match="return_dict=True"):
        run.model(tokens(1, 3), return_dict=False)
    run.args._n_gpu = 2
    with pytest.raises(ValueError, match="one process for each GPU"):
        callback.on_train_begin(run.args, run.state, run.control, **given)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_converted_layers_own_load_and_loss_leave_out_padding(family):
    stock, model, seen = tiny(family), hf.convert(tiny(family)).train(), []
    model.gradient_checkpointing_enable()
    for block in blocks(model).values():
        if block.moe.router.hash_table is None:
            block.moe.config = replace(block.moe.config, balance=CONFIG)
        block.moe.register_forward_hook(lambda _, args, out: seen.append(out))
    expected = 0
    for samples in (SAMPLES[:3], SAMPLES[3:5]):  # the second mask must not reach the first's rerun
        _, loss, loads = by_the_formulas(stock, samples)
        logits, expected = model(**padded(samples), use_cache=False).logits, expected + loss
        torch.testing.assert_close([out.load for out in seen[-2:]], list(loads.values()))
        assert_near(logits, stock(**padded(samples)).logits)  # those of padding too
    (sum(out.aux_loss for out in seen) + expected).backward()
    embedding = "model.embed_tokens.weight"
    assert_near(gradients(model)[embedding], gradients(stock)[embedding], 2e-4)


def trl_trainer(kind, model, folder, config=None, more=None, **changes):
    """TRL's SFT or DPO trainer on SAMPLES. The hub must be off, or TRL reports its use."""
    trl, datasets, tokenizers = map(pytest.importorskip, ("trl", "datasets", "tokenizers"))
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(48)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    columns = {"input_ids": [sample.tolist() for sample in SAMPLES]}
    if kind == "DPO":
        texts = [" " + " ".join(map(str, ids)) + " " for ids in columns["input_ids"]]
        columns = {"prompt": texts, "chosen": texts[::-1], "rejected": texts[1:] + texts[:1]}
    options = TWO_STEPS | {"per_device_train_batch_size": 2, "bf16": False} | changes
    with mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True):
        return getattr(trl, f"{kind}Trainer")(
            model,
            args=getattr(trl, f"{kind}Config")(str(folder), **options),
            train_dataset=datasets.Dataset.from_dict(columns),
            processing_class=transformers.PreTrainedTokenizerFast(
                tokenizer_object=words, pad_token="0", eos_token="0"
            ),
            callbacks=[hf.BalanceCallback(config or config_for(model))],
            **more or {},
        )


@pytest.mark.parametrize("family", ["glm4_moe", "qwen3_moe"])
def test_trls_sft_trainer_with_its_own_adapter(family, tmp_path):
    """By default TRL adds Qwen's own balance loss, which must give way to the user's."""
    sizes = {"router_aux_loss_coef": 5.0} if family == "qwen3_moe" else {}
    start = lora(tiny(family), task_type="CAUSAL_LM")
    more = {"peft_config": copy.deepcopy(start.peft_config["default"])}
    run = trl_trainer("SFT", hf.use_backend(tiny(family, **sizes)), tmp_path, more=more)
    run.model.load_state_dict(start.state_dict())
    run.train()
    assert_all_near(run.model.state_dict(), trained_by_hand(start, equal_shares=True)[0], 1e-4)
    assert run.state.log_history[0]["moe/max_over_mean"] > 1
