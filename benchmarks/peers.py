"""Other libraries' expert blocks, each wrapped to take the arguments of `apply_experts`."""

import gc
import importlib.metadata
import importlib.util
import os
import sys

import torch

# Liger, SonicMoE and Axolotl try dozens of tunings a kernel, which takes many minutes a shape. By
# default each gets a few of its largest tiles. FULL_TUNING=1 leaves their searches whole.
FULL_TUNING = os.environ.get("FULL_TUNING") == "1"
_SONIC_TILES = [(128, 256, False), (256, 128, False), (128, 192, True), (192, 128, True)]


def transformers_experts(implementation="grouped_mm"):
    """The forward function of a stock experts module, on the weights that it is given."""
    from transformers import Qwen3MoeConfig
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

    config = Qwen3MoeConfig(num_experts=1, hidden_size=32, moe_intermediate_size=8)
    config._experts_implementation = implementation
    module = Qwen3MoeExperts(config)
    del module.gate_up_proj, module.down_proj

    def run(x, expert_ids, weights, gate_up_proj, down_proj):
        state = {"gate_up_proj": gate_up_proj, "down_proj": down_proj}
        vars(module).update(state, num_experts=len(down_proj))
        return module(x, expert_ids, weights.to(x.dtype))

    return run


def liger():
    from liger_kernel.ops.fused_moe import LigerFusedMoEFunction

    def run(x, expert_ids, weights, gate_up_proj, down_proj):
        return LigerFusedMoEFunction.apply(x, gate_up_proj, down_proj, expert_ids.int(), weights)

    return run


def sonic():
    os.environ.setdefault("QUACK_COMPILE_WORKERS", "1")  # the shapes already compile side by side
    from sonicmoe import moe_general_routing_inputs
    from sonicmoe.enums import ActivationType

    token_of_slot = {}  # depends on the shape alone, so it is not charged for

    def run(x, expert_ids, weights, gate_up_proj, down_proj):
        if expert_ids.shape not in token_of_slot:
            slots = torch.arange(expert_ids.numel(), device=x.device, dtype=torch.int32)
            token_of_slot[expert_ids.shape] = slots // expert_ids.shape[1]
        return moe_general_routing_inputs(
            x,
            weights.flatten(),
            token_of_slot[expert_ids.shape],
            expert_ids.flatten().int(),
            gate_up_proj.permute(1, 2, 0),
            None,
            down_proj.permute(1, 2, 0),
            None,
            len(down_proj),
            torch.cuda.current_stream().cuda_stream,
            ActivationType.SWIGLU,
            is_inference_mode_enabled=not torch.is_grad_enabled(),
            concat_layout=True,
        )[0]

    return run


def installed(loaders, *arguments):
    """Return `load(*arguments)` of the peers that import, and for the others the reason why not."""
    found, missing = {}, {}
    for name, load in loaders.items():
        try:
            found[name] = load(*arguments)
        except ImportError as error:
            missing[name] = f"not installed ({error})"
    return found, missing


def open_package(name, distribution, folder=None):
    """Make the modules of a package importable, and run no `__init__.py` of it or above it.

    Those would import a whole framework, and patch transformers and PEFT for every contestant.
    """
    path = importlib.metadata.distribution(distribution).locate_file(
        folder or name.replace(".", "/")
    )
    spec = importlib.util.spec_from_file_location(name, path / "__init__.py")
    sys.modules.setdefault(name, importlib.util.module_from_spec(spec))


def load_peers(turn):
    """The peers for bf16 experts, as `installed` returns them."""
    loaders = {"transformers": transformers_experts, "Liger": liger, "SonicMoE": sonic}
    found, missing = installed(loaders)
    for tuner in _tuners():
        tuner.cache_results = False
        if not FULL_TUNING:
            configs = _shortlist(tuner)
            # Each process starts on another tuning, and finds the rest already compiled.
            first = turn % len(configs)
            tuner.configs = configs[first:] + configs[:first]
    return found, missing


def versions(*packages):
    found = (importlib.metadata.distributions(name=package) for package in packages)
    return {package.name: package.version for matches in found for package in matches}


def forget_tunings():
    """What was tuned for another size, or while other processes used the GPU, is tuned again."""
    for tuner in _tuners():
        tuner.cache.clear()


def _tuners():
    tuners = (item for item in gc.get_objects() if type(item).__name__ == "Autotuner")
    owners = ("liger_kernel.ops.fused_moe", "sonicmoe", "quack.gemm_interface", "axolotl")
    return [
        tuner
        for tuner in tuners
        if getattr(tuner, "base_fn", tuner.fn).__module__.startswith(owners)
    ]


def _shortlist(tuner):
    options = [config.all_kwargs() for config in tuner.configs]
    if "config" in options[0]:  # SonicMoE's matmuls
        wanted = [_is_listed(option["config"]) for option in options]
    elif "BLOCK_H" in options[0]:  # the sums over a token's slots
        wanted = [o["BLOCK_H"] in (512, 2048) and o["BLOCK_K"] in (1, 8) for o in options]
    elif "BLOCK_N" in options[0]:  # Liger's matmuls
        deepest = max(option["BLOCK_K"] for option in options)
        wanted = [
            (o["BLOCK_N"], o["BLOCK_K"]) == (128, deepest)
            and ("BLOCK_M" in o or o["num_stages"] in (3, 4))
            for o in options
        ]
    else:
        return tuner.configs
    return [
        config for config, keep in zip(tuner.configs, wanted, strict=True) if keep
    ] or tuner.configs


def _is_listed(config):
    tile = (config.tile_m, config.tile_n, config.pingpong)
    on_hopper = config.device_capacity == 9
    return not on_hopper or (tile in _SONIC_TILES and config.cluster_m == 2 and not config.swap_ab)
