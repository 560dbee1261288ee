"""How transformers sees a model whose experts are quantised."""

from typing import TYPE_CHECKING, Any

from torch import Tensor

from moe_ref._io import import_extra
from moe_ref.hf.checkpoint.writer import tensors_to_save

if TYPE_CHECKING:
    from transformers.quantizers.base import HfQuantizer
else:
    HfQuantizer = import_extra("transformers.quantizers").HfQuantizer


class ExpertsQuantizer(HfQuantizer):
    """A model's ``hf_quantizer``, which ``save_pretrained`` asks for the tensors."""

    is_trainable = True

    def __init__(self, scheme: str) -> None:
        self.quantization_config, self.pre_quantized = None, True  # type: ignore[assignment]
        self._scheme = scheme

    def is_serializable(self) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor], dict[str, str]]:
        return tensors_to_save(model, self._scheme), {}
