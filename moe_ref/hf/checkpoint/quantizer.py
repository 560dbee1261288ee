"""How transformers sees a model whose experts are quantised."""

from typing import TYPE_CHECKING

from moe_ref._io import import_extra

if TYPE_CHECKING:
    from transformers.quantizers.base import HfQuantizer
else:
    HfQuantizer = import_extra("transformers.quantizers").HfQuantizer


class ExpertsQuantizer(HfQuantizer):
    """A model's ``hf_quantizer``."""

    is_trainable = True

    def __init__(self) -> None:
        self.quantization_config, self.pre_quantized = None, True  # type: ignore[assignment]

    def is_serializable(self) -> bool:
        return True
