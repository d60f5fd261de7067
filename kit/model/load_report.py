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
        rows: dict[str, object] = {"dtype": self.dtype}
        if self.quantization:
            rows["dtype"] = f"{self.dtype}, with {self.quantization} weights"
        if self.adapter:
            rows["adapter"] = self.adapter
        rows["device"] = self.device
        rows["attention"] = self.attention
        rows["licence"] = self.licence or "none named in a model card"
        rows["repairs"] = "\n".join(self.repairs) or "none"
        if self.notes:
            rows["notes"] = "\n".join(self.notes)
        return f"Loaded {self.source}", rows
