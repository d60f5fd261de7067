"""What a generation comes to."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import pandas as pd

from kit.display.summaries import Summarized
from kit.generation.choices import Choice, Choices


@dataclass(frozen=True, repr=False)
class Generation(Summarized):
    """One continuation. `token_ids` ends with what stopped it, and `text` ends just before.

    `finish` is "length", "eos", "stop" or, under `max_time`, "time". `tokens_per_second` includes
    the time to read the prompt, and not that to compile. `prompt_ids` has the tokens that the
    model was given.
    """

    text: str
    token_ids: list[int]
    tokens_per_second: float
    finish: str
    _choices: Sequence[Choice] = field(default=(), compare=False)
    prompt_ids: list[int] = field(default_factory=list, compare=False)

    def choices(self) -> Choices:
        """Each token's probability and its runners-up.

        Those are taken after any penalties, and before temperature, top-k or top-p.
        """
        table = pd.DataFrame(self._choices, columns=list(Choice._fields))
        return Choices(table.rename_axis("step"))

    def __str__(self) -> str:
        return self.text

    def _summary(self) -> tuple[str, dict[str, str]]:
        title = (
            f"{len(self.token_ids)} tokens at {self.tokens_per_second:.3g} tokens/s, "
            f"ended by {self.finish}"
        )
        return title, {"text": self.text}
