"""A model's predictions of a text, kept without the model and without its logits.

The logits of a long text fit nowhere, and two large models may not fit together. So the decoder's outputs
go to a file, the decoder is freed, and the model's own head makes a few logits at a time from that file.
"""

from collections.abc import Iterable, Iterator
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor, nn

from turnout._compare.text import Tokens

_LOGITS_AT_ONCE = 1 << 23


class _Replay(nn.Module):
    """Stands in for the decoder, so that whatever the model does to its logits, such as scaling, is done."""

    def __init__(self, output_type: type) -> None:
        super().__init__()
        self.output_type = output_type
        self.hidden: Tensor | None = None

    def forward(self, *arguments: Any, **options: Any) -> Any:
        return self.output_type(last_hidden_state=self.hidden)


class Predictions:
    """It takes the decoder out of `model`. `file` is empty, and must stay open."""

    @torch.no_grad()
    def __init__(
        self, name: str, model: Any, tokens: Tokens, windows: Iterable[range], file: IO[bytes]
    ) -> None:
        self._name, self._file = name, file
        self._device, self._dtype = model.device, model.dtype
        embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
        self._rows = max(1, _LOGITS_AT_ONCE // len(head.weight))
        # A multimodal model may hold its whole language model as one part.
        *_, model = (part for part in model.modules() if {embeddings, head} <= set(part.modules()))
        self._model = model
        place, decoder = next(child for child in model.named_children() if embeddings in child[1].modules())
        for window in windows:
            ids = tokens.inputs(window).to(self._device)
            output = decoder(input_ids=ids[None], use_cache=False, return_dict=True)
            hidden = output.last_hidden_state[0, -len(window) :]
            self._dtype = hidden.dtype
            np.save(file, hidden.cpu().contiguous().view(torch.uint8).numpy())
        self._replay = _Replay(type(output))
        setattr(model, place, self._replay)

    @torch.no_grad()
    def log_probabilities(self, windows: Iterable[range]) -> Iterator[Tensor]:
        """fp32 [some tokens, vocabulary], in the text's order, for the same `windows`."""
        # Logits in bf16 are often 1/8 apart, which would blur a small difference and make ties.
        nn.Module.float(self._model)
        self._file.seek(0)
        for _ in windows:
            window = torch.from_numpy(np.load(self._file)).view(self._dtype)
            for hidden in window.split(self._rows):
                self._replay.hidden = hidden[None].to(self._device, torch.float32)
                unread = torch.zeros(1, len(hidden), dtype=torch.int64, device=self._device)
                output = self._model(input_ids=unread, output_router_logits=False, return_dict=True)
                result = output.logits[0].log_softmax(-1)
                if result.isnan().any():
                    raise ValueError(
                        f"{self._name} gives logits that are NaN or infinite in {self._dtype}; "
                        "`turnout check` tests its MoE layers."
                    )
                yield result
