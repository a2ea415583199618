"""One suite's results on one GPU, and the JSON file that holds them."""

import json
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from .comparison import Record

FOLDER = Path(__file__).resolve().with_name("results")


def slug(gpu: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", gpu.lower()).strip("-").removeprefix("nvidia-")


@dataclass
class Results:
    gpu: str
    suite: str
    cold_code: bool
    environment: dict[str, Any]  # the date, versions and the floor's rates
    cells: int  # in the whole suite; fewer records mean a filtered or interrupted run
    records: list[Record] = field(default_factory=list)

    @property
    def is_whole(self) -> bool:
        return len(self.records) >= self.cells

    @property
    def title(self) -> str:
        partial = f", {len(self.records)} of {self.cells} cells" * (not self.is_whole)
        return f"{self.gpu}{', cold code' * self.cold_code}{partial}"

    @property
    def stem(self) -> str:
        return f"{slug(self.gpu)}-{self.suite}{'-cold-code' * self.cold_code}"

    def save(self, folder: Path) -> None:
        """One record a line, to keep the file small and its changes readable."""
        head = json.dumps({name: value for name, value in vars(self).items() if name != "records"})
        records = ",\n".join(json.dumps(asdict(record)) for record in self.records)
        path = folder / f"{self.stem}.json"
        folder.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(".part")
        unfinished.write_text(f'{head[:-1]}, "records": [\n{records}\n]}}\n')
        unfinished.replace(path)


def load_all(folder: Path) -> list[Results]:
    """By GPU, with warm code before cold."""
    files = (json.loads(path.read_text()) for path in sorted(folder.glob("*.json")))
    found = [Results(**file | {"records": [Record(**record) for record in file["records"]]}) for file in files if "suite" in file]
    return sorted(found, key=lambda results: (results.gpu, results.cold_code))
