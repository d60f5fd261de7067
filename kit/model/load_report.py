"""`LoadReport`: where a model came from, and what was repaired on loading it."""

from dataclasses import dataclass

from kit.display.summaries import Summarized


@dataclass(frozen=True, repr=False)
class LoadReport(Summarized):
    source: str
    licence: str | None
    repairs: tuple[str, ...]
    notes: tuple[str, ...]
    dtype: str = ""
    device: str = ""
    attention: str = ""
    quantization: str | None = None
    revision: str | None = None  # the commit of a model from the Hub
    adapter: str | None = None

    def _summary(self) -> tuple[str, dict[str, object]]:
        rows = {
            "dtype": self.dtype
            + (f", with {self.quantization} weights" if self.quantization else ""),
            **({"adapter": self.adapter} if self.adapter else {}),
            "device": self.device,
            "attention": self.attention,
            "licence": self.licence or "none named in a model card",
            "repairs": "\n".join(self.repairs) or "none",
        }
        return f"Loaded {self.source}", rows | (
            {"notes": "\n".join(self.notes)} if self.notes else {}
        )
